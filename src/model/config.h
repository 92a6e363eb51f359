#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/token.h"

namespace spanwise {

// The shape and constants of a decoder, whatever its family.
struct ModelConfig {
  int layers = 0;
  int width = 0;
  int mlp_width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  int vocabulary = 0;
  int context_length = 0;

  bool tied_embedding = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;

  float norm_epsilon = 0;
  float embedding_scale = 1;
  float attention_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  // RoPE's angle for each position, [head_width / 2].
  std::vector<float> rope_frequencies;

  // The tokens that end a generation.
  std::vector<Token> end_tokens;

  // The weights in the matrices of all layers, which leaves out the embedding.
  int64_t LayerWeights() const;
};

// Reads config.json and generation_config.json. Throws an Error that names whatever in them we
// cannot compute exactly.
ModelConfig ReadModelConfig(const std::filesystem::path& folder);

}  // namespace spanwise
