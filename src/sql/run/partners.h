// The side of an AI join that is held in memory while the other streams by.
#pragma once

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

  // For each row of `keys`, the partners whose keys may be equal. `keys` may have no columns.
  std::vector<std::span<const duckdb::sel_t>> Candidates(duckdb::DataChunk& keys) const;
  double MeanCandidates() const {
    return double(rows->size()) / std::max(double(buckets.size()), 1.0);
  }
};

class PhysicalPartners final : public duckdb::PhysicalOperator {
 public:
  PhysicalPartners(duckdb::PhysicalPlan& plan, duckdb::PhysicalOperator& input,
                   duckdb::vector<Expr> keys);

  const Partners& partners() const { return sink_state->Cast<Partners>(); }

  std::string GetName() const override { return "AI_PARTNERS"; }
  bool IsSink() const override { return true; }
  duckdb::unique_ptr<duckdb::GlobalSinkState> GetGlobalSinkState(
      duckdb::ClientContext& context) const override;
  duckdb::SinkResultType Sink(duckdb::ExecutionContext& context, duckdb::DataChunk& chunk,
                              duckdb::OperatorSinkInput& input) const override;

 private:
  duckdb::vector<Expr> keys_;
};

}  // namespace spanwise
