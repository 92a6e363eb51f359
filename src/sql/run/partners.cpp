#include "sql/run/partners.h"

#include <duckdb/execution/expression_executor.hpp>
#include <limits>

namespace spanwise {
namespace {

std::vector<duckdb::hash_t> HashesOf(duckdb::DataChunk& keys) {
  if (keys.ColumnCount() == 0) return std::vector<duckdb::hash_t>(keys.size());
  duckdb::Vector hashes(duckdb::LogicalType::HASH);
  keys.Hash(hashes);
  hashes.Flatten();
  const auto* first = duckdb::FlatVector::GetData<duckdb::hash_t>(hashes);
  return {first, first + keys.size()};
}

}  // namespace

std::vector<std::span<const duckdb::sel_t>> Partners::Candidates(duckdb::DataChunk& keys) const {
  std::vector<std::span<const duckdb::sel_t>> candidates;
  for (const duckdb::hash_t hash : HashesOf(keys)) {
    const auto bucket = buckets.find(hash);
    candidates.emplace_back();
    if (bucket != buckets.end()) candidates.back() = bucket->second;
  }
  return candidates;
}

PhysicalPartners::PhysicalPartners(duckdb::PhysicalPlan& plan, duckdb::PhysicalOperator& input,
                                   duckdb::vector<Expr> keys, std::vector<bool> null_can_match)
    : PhysicalOperator(plan, duckdb::PhysicalOperatorType::EXTENSION, input.types,
                       input.estimated_cardinality),
      keys_(std::move(keys)),
      null_can_match_(std::move(null_can_match)) {
  children.push_back(input);
}

duckdb::unique_ptr<duckdb::GlobalSinkState> PhysicalPartners::GetGlobalSinkState(
    duckdb::ClientContext& context) const {
  auto state = duckdb::make_uniq<Partners>();
  state->rows = NewRows(context, types);
  return state;
}

duckdb::SinkResultType PhysicalPartners::Sink(duckdb::ExecutionContext& context,
                                              duckdb::DataChunk& chunk,
                                              duckdb::OperatorSinkInput& input) const {
  auto& state = input.global_state.Cast<Partners>();
  if (state.rows->size() + chunk.size() > std::numeric_limits<int32_t>::max()) {
    throw duckdb::InvalidInputException("An AI join takes at most 2,147,483,647 partners.");
  }
  Types key_types;
  for (const Expr& key : keys_) key_types.push_back(key->GetReturnType());
  const Rows keys = NewRows(context.client, key_types);
  duckdb::ExpressionExecutor executor(context.client);
  for (const Expr& key : keys_) executor.AddExpression(*key);
  executor.Execute(chunk, *keys);
  const std::vector<duckdb::hash_t> hashes = HashesOf(*keys);
  keys->Flatten();
  for (size_t row = 0; row < chunk.size(); ++row) {
    bool can_match = true;
    for (size_t key = 0; key < keys_.size(); ++key) {
      can_match &= null_can_match_[key] || !duckdb::FlatVector::IsNull(keys->data[key], row);
    }
    if (can_match) state.buckets[hashes[row]].push_back(state.matched.size());
    state.matched.emplace_back();
  }
  AppendRows(*state.rows, chunk);
  return duckdb::SinkResultType::NEED_MORE_INPUT;
}

}  // namespace spanwise
