#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "base/poll.h"
#include "model/config.h"
#include "model/tensor_source.h"

namespace spanwise {

struct LayerWeights {
  std::unique_ptr<Norm> attention_norm;
  std::unique_ptr<Matrix> query;
  std::unique_ptr<Matrix> key_value;
  std::unique_ptr<Norm> query_norm;  // Null in most families, like the next.
  std::unique_ptr<Norm> key_norm;
  std::unique_ptr<Matrix> attention_output;
  std::unique_ptr<Norm> mlp_norm;
  std::unique_ptr<Matrix> gate_up;
  std::unique_ptr<Matrix> down;
};

// A model's weights on a device.
struct Weights {
  std::vector<std::byte> embedding_copy;  // What `embedding` reads, if not the checkpoint.
  std::unique_ptr<Table> embedding;
  std::vector<LayerWeights> layers;
  std::unique_ptr<Norm> final_norm;
  std::unique_ptr<Table> output_rows;  // Null if they are the embedding's.
  std::unique_ptr<Output> output;
};

// The linear layers with these names, each of this shape, as one matrix.
std::unique_ptr<Matrix> LoadStacked(TensorSource& tensors, Backend& backend,
                                    const std::vector<std::string>& names,
                                    const std::vector<int64_t>& shape, bool biased);

// The memory that LoadWeights takes.
int64_t WeightBytes(const ModelConfig& config, const Backend& backend);

// `tensors` must outlive the result. Throws an Error if they do not fit `config`. A CPU reads each
// token's embedding from them, unless it `copies_embedding`.
Weights LoadWeights(const ModelConfig& config, TensorSource& tensors, Backend& backend,
                    const Poll& poll, bool copies_embedding = false);

}  // namespace spanwise
