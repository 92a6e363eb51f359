#include "model/encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

#include "model/weights.h"

namespace spanwise {
namespace {

// With frequencies of 0, keys and queries are not rotated.
AttentionShape ShapeOf(const EncoderConfig& config) {
  const int head_width = config.width / config.heads;
  return {1,
          config.heads,
          config.heads,
          head_width,
          1 / std::sqrt(static_cast<float>(head_width)),
          std::vector<float>(head_width / 2)};
}

}  // namespace

Encoder::Encoder(const EncoderConfig& config, Checkpoint& checkpoint, EncoderBackend& backend)
    : config_(config),
      capacity_(std::max(config.context_length, 1024)),
      backend_(backend),
      kv_(backend.NewKvStore(ShapeOf(config), capacity_)),
      residual_(backend.NewBuffer(capacity_, config.width, Bits::k32)),
      queries_(backend.NewBuffer(capacity_, config.width, Bits::k32)),
      attended_(backend.NewBuffer(capacity_, config.width, Bits::k32)),
      narrow_(backend.NewOperand(capacity_, config.width)),
      key_values_(backend.NewBuffer(capacity_, 2 * config.width, Bits::k32)),
      hidden_(backend.NewBuffer(capacity_, config.mlp_width, Bits::k32)),
      wide_(backend.NewOperand(capacity_, config.mlp_width)) {
  const int width = config.width;
  const auto table = [&](const std::string& name, int rows) {
    return backend.LoadTable(
        checkpoint.Take("embeddings." + name + "_embeddings.weight", {rows, width}));
  };
  const auto norm = [&](const std::string& name) {
    return backend.LoadLayerNorm(checkpoint.Take(name + ".LayerNorm.weight", {width}),
                                 checkpoint.Take(name + ".LayerNorm.bias", {width}),
                                 config.norm_epsilon);
  };
  const auto stack = [&](const std::vector<std::string>& names, int outputs, int inputs) {
    return LoadStacked(checkpoint, backend, names, {outputs, inputs}, true);
  };
  words_ = table("word", config.vocabulary);
  positions_ = table("position", config.positions);
  token_types_ = table("token_type", config.token_types);
  first_norm_ = norm("embeddings");
  for (int i = 0; i < config.layers; ++i) {
    const std::string layer = "encoder.layer." + std::to_string(i);
    const std::string self = layer + ".attention.self.";
    layers_.push_back({.query = stack({self + "query"}, width, width),
                       .key_value = stack({self + "key", self + "value"}, width, width),
                       .attention_output = stack({layer + ".attention.output.dense"}, width, width),
                       .attention_norm = norm(layer + ".attention.output"),
                       .up = stack({layer + ".intermediate.dense"}, config.mlp_width, width),
                       .down = stack({layer + ".output.dense"}, width, config.mlp_width),
                       .mlp_norm = norm(layer + ".output")});
  }
}

std::vector<std::vector<float>> Encoder::Embed(std::span<const std::vector<Token>> texts,
                                               const std::function<bool()>& unwanted) {
  std::vector<Token> tokens;
  std::vector<Token> positions;
  std::vector<Chunk> chunks;
  for (const std::vector<Token>& text : texts) {
    const Extent pages = {static_cast<int>(tokens.size()), static_cast<int>(text.size())};
    chunks.push_back({.context = {pages}, .rows = pages.count, .sees_ahead = true});
    tokens.insert(tokens.end(), text.begin(), text.end());
    positions.resize(tokens.size());
    std::iota(positions.begin() + pages.first, positions.end(), 0);
  }
  backend_.Embed(*words_, tokens, 1, *residual_);
  backend_.AddRows(*token_types_, std::vector<Token>(tokens.size()), *residual_);
  backend_.AddRows(*positions_, positions, *residual_);
  backend_.ApplyLayerNorm(*first_norm_, *residual_);
  const auto plan = backend_.PlanAttention(chunks, *kv_);
  for (const Layer& layer : layers_) {
    if (unwanted()) return {};
    Update(layer, {*plan, *kv_, 0});
  }

  std::vector<std::vector<float>> vectors;
  vectors.reserve(chunks.size());
  for (const Chunk& chunk : chunks) {
    vectors.push_back(Pool(chunk.context[0].first, config_.pools_first_token ? 1 : chunk.rows));
  }
  return vectors;
}

void Encoder::Update(const Layer& layer, const AttentionLayer& at) {
  backend_.Prepare(*residual_, nullptr, *narrow_);
  backend_.Multiply(*narrow_, *layer.key_value, *key_values_);
  backend_.WriteKv(at, *key_values_, nullptr);
  backend_.Multiply(*narrow_, *layer.query, *queries_);
  backend_.Attend(at, *queries_, nullptr, *attended_);
  backend_.Prepare(*attended_, nullptr, *narrow_);
  backend_.MultiplyAdd(*narrow_, *layer.attention_output, 1, *residual_, {});
  backend_.ApplyLayerNorm(*layer.attention_norm, *residual_);

  backend_.Prepare(*residual_, nullptr, *narrow_);
  backend_.Multiply(*narrow_, *layer.up, *hidden_);
  backend_.ApplyGelu(*hidden_);
  backend_.Prepare(*hidden_, nullptr, *wide_);
  backend_.MultiplyAdd(*wide_, *layer.down, 1, *residual_, {});
  backend_.ApplyLayerNorm(*layer.mlp_norm, *residual_);
}

std::vector<float> Encoder::Pool(int first_row, int rows) {
  std::vector<float> sum(config_.width);
  for (int row = first_row; row < first_row + rows; ++row) {
    std::ranges::transform(backend_.ReadRow(*residual_, row), sum, sum.begin(), std::plus());
  }
  const float length = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0F));
  for (float& element : sum) element /= std::max(length, 1e-12F);
  return sum;
}

}  // namespace spanwise
