#include "model/weights.h"

#include <string>

namespace spanwise {
namespace {

// Loads tensors by the names that `transformers` gives them.
class Loader {
 public:
  Loader(const ModelConfig& config, TensorSource& tensors, Backend& backend)
      : config_(config), tensors_(tensors), backend_(backend) {}

  std::unique_ptr<Norm> LoadNorm(const std::string& name, int width) {
    return backend_.LoadNorm(tensors_.Take(name + ".weight", {width}), config_.norm_epsilon);
  }

  LayerWeights LoadLayer(int index) {
    const std::string layer = "model.layers." + std::to_string(index);
    const std::string attention = layer + ".self_attn.";
    const int width = config_.width;
    const int queries = config_.heads * config_.head_width;
    const int keys = config_.kv_heads * config_.head_width;
    const auto head_norm = [&](const char* name) {
      return config_.head_norms ? LoadNorm(attention + name, config_.head_width) : nullptr;
    };
    return {
        .attention_norm = LoadNorm(layer + ".input_layernorm", width),
        .query = Stack({attention + "q_proj"}, queries, width, config_.qkv_bias),
        .key_value =
            Stack({attention + "k_proj", attention + "v_proj"}, keys, width, config_.qkv_bias),
        .query_norm = head_norm("q_norm"),
        .key_norm = head_norm("k_norm"),
        .attention_output = Stack({attention + "o_proj"}, width, queries, config_.output_bias),
        .mlp_norm = LoadNorm(layer + ".post_attention_layernorm", width),
        .gate_up = backend_.LoadGated(
            tensors_.Take(layer + ".mlp.gate_proj.weight", {config_.mlp_width, width}),
            tensors_.Take(layer + ".mlp.up_proj.weight", {config_.mlp_width, width})),
        .down = Stack({layer + ".mlp.down_proj"}, width, config_.mlp_width, false),
    };
  }

 private:
  std::unique_ptr<Matrix> Stack(const std::vector<std::string>& names, int outputs, int inputs,
                                bool biased) {
    return LoadStacked(tensors_, backend_, names, {outputs, inputs}, biased);
  }

  const ModelConfig& config_;
  TensorSource& tensors_;
  Backend& backend_;
};

}  // namespace

std::unique_ptr<Matrix> LoadStacked(TensorSource& tensors, Backend& backend,
                                    const std::vector<std::string>& names,
                                    const std::vector<int64_t>& shape, bool biased) {
  std::vector<TensorView> weights;
  std::vector<TensorView> biases;
  for (const std::string& name : names) {
    weights.push_back(tensors.Take(name + ".weight", shape));
    if (biased) biases.push_back(tensors.Take(name + ".bias", {shape[0]}));
  }
  return backend.LoadMatrix(weights, biases);
}

int64_t WeightBytes(const ModelConfig& config, const Backend& backend) {
  const WeightSizes sizes = backend.BytesPerWeight();
  const double per_word = sizes.output + sizes.table * (config.tied_embedding ? 1 : 2);
  return static_cast<int64_t>(static_cast<double>(config.LayerWeights()) * sizes.matrix +
                              per_word * config.vocabulary * config.width);
}

Weights LoadWeights(const ModelConfig& config, TensorSource& tensors, Backend& backend,
                    const Poll& poll, bool copies_embedding) {
  Loader loader(config, tensors, backend);
  const std::vector<int64_t> table_shape = {config.vocabulary, config.width};
  Weights weights;
  TensorView embedding = tensors.Take("model.embed_tokens.weight", table_shape);
  if (copies_embedding) {
    weights.embedding_copy.assign(embedding.data, embedding.Row(embedding.rows));
    embedding.data = weights.embedding_copy.data();
  }
  weights.embedding = backend.LoadTable(embedding);
  weights.final_norm = loader.LoadNorm("model.norm", config.width);
  if (!config.tied_embedding || tensors.Has("lm_head.weight")) {
    weights.output_rows = backend.LoadTable(tensors.Take("lm_head.weight", table_shape));
  }
  // The largest tensor goes first, while there is room for it in both forms.
  weights.output =
      backend.LoadOutput(weights.output_rows ? *weights.output_rows : *weights.embedding,
                         *weights.final_norm, config.logit_scale);
  for (int layer = 0; layer < config.layers; ++layer) {
    tensors.Release();
    poll();
    weights.layers.push_back(loader.LoadLayer(layer));
  }
  tensors.Release();
  tensors.CheckAllTaken();
  return weights;
}

}  // namespace spanwise
