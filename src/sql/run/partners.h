// The side of an AI join that is held in memory while the other streams by.
#pragma once

#include <atomic>
#include <deque>
#include <duckdb/execution/physical_operator.hpp>
#include <span>
#include <unordered_map>
#include <vector>

#include "sql/plan/expressions.h"
#include "sql/run/rows.h"

namespace spanwise {

struct Partners final : duckdb::GlobalSinkState {
  Rows rows;
  // By the hash of their keys, which is 0 for all where there are none.
  std::unordered_map<duckdb::hash_t, RowNumbers> buckets;
  // For a join that gives partners at its end: which have matched. Several threads may mark them.
  std::deque<std::atomic<bool>> matched;
  std::atomic<size_t> matched_count = 0;

  void Mark(size_t partner) { matched_count += matched[partner].exchange(true) ? 0 : 1; }

  // For each row of `keys`, the partners whose keys may be equal. `keys` may have no columns.
  std::vector<std::span<const duckdb::sel_t>> Candidates(duckdb::DataChunk& keys) const;
  double MeanCandidates() const {
    return double(rows->size()) / std::max(double(buckets.size()), 1.0);
  }
};

class PhysicalPartners final : public duckdb::PhysicalOperator {
 public:
  PhysicalPartners(duckdb::PhysicalPlan& plan, duckdb::PhysicalOperator& input,
                   duckdb::vector<Expr> keys, std::vector<bool> null_can_match);

  Partners& partners() const { return sink_state->Cast<Partners>(); }

  std::string GetName() const override { return "AI_PARTNERS"; }
  bool IsSink() const override { return true; }
  duckdb::unique_ptr<duckdb::GlobalSinkState> GetGlobalSinkState(
      duckdb::ClientContext& context) const override;
  duckdb::SinkResultType Sink(duckdb::ExecutionContext& context, duckdb::DataChunk& chunk,
                              duckdb::OperatorSinkInput& input) const override;

 private:
  duckdb::vector<Expr> keys_;
  std::vector<bool> null_can_match_;
};

}  // namespace spanwise
