#include "model/transformer.h"

#include <algorithm>

namespace spanwise {
namespace {

// The last row of each chunk that is read, as a row of the batch and as a chunk of its own.
std::pair<std::vector<int>, std::vector<Chunk>> ReadRows(const Batch& batch) {
  std::vector<int> last_rows;
  for (int rows = 0; const Chunk& chunk : batch.chunks)
    last_rows.push_back((rows += chunk.rows) - 1);
  std::vector<int> rows;
  std::vector<Chunk> chunks;
  for (const int index : batch.read_chunks) {
    const Chunk& chunk = batch.chunks[index];
    rows.push_back(last_rows[index]);
    chunks.push_back({chunk.context, 1, chunk.position + chunk.rows - 1});
  }
  return {rows, chunks};
}

}  // namespace

AttentionShape AttentionShapeOf(const ModelConfig& config) {
  return {config.layers,     config.heads,           config.kv_heads,
          config.head_width, config.attention_scale, config.rope_frequencies};
}

Transformer::Transformer(const ModelConfig& config, Backend& backend, Weights weights,
                         Capacity capacity)
    : config_(config),
      backend_(backend),
      weights_(std::move(weights)),
      kv_(backend.NewKvStore(AttentionShapeOf(config), capacity.pages)),
      residual_(backend.NewBuffer(capacity.tokens, config.width, Bits::kOfSums)),
      normed_(backend.NewOperand(capacity.tokens, config.width)),
      queries_(backend.NewBuffer(capacity.tokens, config.heads * config.head_width, Bits::k16)),
      attended_(backend.NewBuffer(capacity.tokens, config.heads * config.head_width, Bits::k16)),
      mixed_(backend.NewOperand(capacity.tokens, config.heads * config.head_width)),
      key_values_(
          backend.NewBuffer(capacity.tokens, 2 * config.kv_heads * config.head_width, Bits::k16)),
      hidden_(backend.NewOperand(capacity.tokens, config.mlp_width)) {}

int64_t Transformer::BufferBytes(const ModelConfig& config, int tokens) {
  const int64_t floats = 2 * config.width + 2 * config.mlp_width +
                         (3 * config.heads + 2 * config.kv_heads) * config.head_width;
  return floats * tokens * int64_t{sizeof(float)};
}

StepFuture Transformer::Forward(const Batch& batch, const std::function<bool()>& unwanted) {
  if (batch.tokens.empty()) return [] { return StepResult(); };
  backend_.BeginStep();
  backend_.Embed(*weights_.embedding, batch.tokens, config_.embedding_scale, *residual_);
  backend_.Prepare(*residual_, weights_.layers[0].attention_norm.get(), *normed_);
  const auto plan = backend_.PlanAttention(batch.chunks, *kv_);
  const int last = config_.layers - 1;
  // The heads that look things up are in these layers.
  const int survey_begin = std::min(config_.layers / 2, last - 1);
  const int survey_end = std::max(config_.layers * 4 / 5, survey_begin + 1);
  for (int layer = 0; layer <= last; ++layer) {
    if (unwanted()) return nullptr;
    const LayerWeights& weights = weights_.layers[layer];
    backend_.Multiply(*normed_, *weights.key_value, *key_values_);
    backend_.WriteKv({*plan, *kv_, layer}, *key_values_, weights.key_norm.get());
    if (layer == last) break;
    Update(layer, *plan);
    if (layer >= survey_begin && layer < survey_end)
      backend_.SumAttention({*plan, *kv_, layer}, *queries_, weights.query_norm.get());
    // Nothing reads the KV of a survey's tokens in later layers.
    if (layer + 1 == survey_end && std::ranges::all_of(batch.chunks, &Chunk::surveyed)) break;
  }
  if (!batch.readouts.empty()) ReadOut(batch);
  return backend_.EndStep();
}

// Takes the layer's normalized input from `normed_`, and leaves the next layer's there.
void Transformer::Update(int layer, const AttentionPlan& plan) {
  const LayerWeights& weights = weights_.layers[layer];
  backend_.Multiply(*normed_, *weights.query, *queries_);
  backend_.AttendAndPrepare({plan, *kv_, layer}, *queries_, weights.query_norm.get(), *attended_,
                            *mixed_);
  backend_.MultiplyAdd(*mixed_, *weights.attention_output, config_.residual_scale, *residual_,
                       {weights.mlp_norm.get(), normed_.get()});

  backend_.MultiplyGated(*normed_, *weights.gate_up, *hidden_);
  NextOperand next;
  if (layer + 1 < config_.layers)
    next = {weights_.layers[layer + 1].attention_norm.get(), normed_.get()};
  backend_.MultiplyAdd(*hidden_, *weights.down, config_.residual_scale, *residual_, next);
}

// Of the last layer, a token that nobody reads needs only its K and V.
void Transformer::ReadOut(const Batch& batch) {
  const auto [rows, chunks] = ReadRows(batch);
  backend_.KeepRows(rows, *residual_);
  backend_.Prepare(*residual_, weights_.layers.back().attention_norm.get(), *normed_);
  Update(config_.layers - 1, *backend_.PlanAttention(chunks, *kv_));
  backend_.ReadOut(*residual_, *weights_.output, batch.readouts);
}

}  // namespace spanwise
