#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/checkpoint.h"

namespace spanwise {

// The shape of a BERT model, and how sentence-transformers makes one vector of its output.
struct EncoderConfig {
  int layers = 0;
  int width = 0;
  int mlp_width = 0;
  int heads = 0;
  int vocabulary = 0;
  int positions = 0;
  int token_types = 0;
  float norm_epsilon = 0;
  // The most tokens of a text that it is meant to read.
  int context_length = 0;
  // Otherwise it takes the mean of all.
  bool pools_first_token = false;
};

// Throws an Error that names whatever in the folder's configs we cannot compute exactly.
EncoderConfig ReadEncoderConfig(const std::filesystem::path& folder);

// The forward pass of the BERT family. For one thread at a time.
class Encoder {
 public:
  // `checkpoint` and `backend` must outlive this.
  Encoder(const EncoderConfig& config, Checkpoint& checkpoint, EncoderBackend& backend);

  // The most tokens in one call.
  int capacity() const { return capacity_; }

  // A vector of length 1 for each text, which depends on no other. Asks `unwanted` between layers,
  // and if so returns none at once.
  std::vector<std::vector<float>> Embed(std::span<const std::vector<Token>> texts,
                                        const std::function<bool()>& unwanted);

 private:
  struct Layer {
    std::unique_ptr<Matrix> query;
    std::unique_ptr<Matrix> key_value;
    std::unique_ptr<Matrix> attention_output;
    std::unique_ptr<Norm> attention_norm;
    std::unique_ptr<Matrix> up;
    std::unique_ptr<Matrix> down;
    std::unique_ptr<Norm> mlp_norm;
  };

  void Update(const Layer& layer, const AttentionLayer& at);
  std::vector<float> Pool(int first_row, int rows);

  const EncoderConfig config_;
  const int capacity_;
  EncoderBackend& backend_;
  std::unique_ptr<Table> words_;
  std::unique_ptr<Table> positions_;
  std::unique_ptr<Table> token_types_;
  std::unique_ptr<Norm> first_norm_;
  std::vector<Layer> layers_;
  // Of one layer, which each overwrites.
  const std::unique_ptr<KvStore> kv_;
  const std::unique_ptr<Buffer> residual_;  // [tokens, width], like the next three
  const std::unique_ptr<Buffer> queries_;
  const std::unique_ptr<Buffer> attended_;
  const std::unique_ptr<Operand> narrow_;
  const std::unique_ptr<Buffer> key_values_;  // [tokens, 2 * width]
  const std::unique_ptr<Buffer> hidden_;      // [tokens, mlp_width], like the next
  const std::unique_ptr<Operand> wide_;
};

}  // namespace spanwise
