#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/batch.h"
#include "model/config.h"
#include "model/weights.h"

namespace spanwise {

AttentionShape AttentionShapeOf(const ModelConfig& config);

// The forward pass of every family, with its KV and buffers. For one thread at a time.
class Transformer {
 public:
  struct Capacity {
    int tokens = 0;  // In one batch.
    int pages = 0;
  };

  // `config` and `backend` must outlive this.
  Transformer(const ModelConfig& config, Backend& backend, Weights weights, Capacity capacity);

  // At most the memory of the buffers, for batches of this many tokens.
  static int64_t BufferBytes(const ModelConfig& config, int tokens);

  // Gives the back end one step, which writes the KV of the batch's tokens and makes its readouts.
  // A surveyed chunk's attention is summed over the layers where that tells what the model looks
  // for. Asks `unwanted` between layers, and if so returns null at once, leaving the KV unfinished.
  StepFuture Forward(const Batch& batch, const std::function<bool()>& unwanted);

  KvStore& kv() { return *kv_; }

 private:
  void Update(int layer, const AttentionPlan& plan);
  void ReadOut(const Batch& batch);

  const ModelConfig& config_;
  Backend& backend_;
  const Weights weights_;
  const std::unique_ptr<KvStore> kv_;
  const std::unique_ptr<Buffer> residual_;  // [tokens, width]
  const std::unique_ptr<Operand> normed_;   // [tokens, width]
  const std::unique_ptr<Buffer> queries_;   // [tokens, heads * head_width], like the next two
  const std::unique_ptr<Buffer> attended_;
  const std::unique_ptr<Operand> mixed_;
  const std::unique_ptr<Buffer> key_values_;  // [tokens, 2 * kv_heads * head_width]
  const std::unique_ptr<Operand> hidden_;     // [tokens, mlp_width]
};

}  // namespace spanwise
