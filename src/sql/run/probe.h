#pragma once

#include <span>
#include <vector>

#include "sql/run/evaluator.h"
#include "sql/run/partners.h"

namespace spanwise {

// Some rows' way through one join. Their pairs are made a batch at a time, and never stored.
class Probe {
 public:
  struct Join {
    const Stage& stage;
    Partners& partners;
    Conjunction& condition;
    // Whether a semi or anti join stops asking about a row once it has a match.
    bool first_match;
    // Whether a batch should have pairs of all the rows, since they are on several servers.
    bool spreads;
    // Whether the condition's calls have been made ahead.
    bool is_answered;
  };

  Probe(const Join& join, Rows rows, duckdb::DataChunk& keys);

  bool done() const { return done_; }
  // The candidate pairs that have not been looked at.
  size_t pairs_left() const;

  // Asks about at most `most_pairs` more pairs, and returns the rows that this settles, with the
  // partners' columns unless the join only filters. May return none.
  Rows Next(size_t most_pairs);

 private:
  // Fills the two lists with the sides of each pair.
  void TakePairs(size_t most, RowNumbers& rows, RowNumbers& partners);
  Rows Unpaired();

  const Join join_;
  Rows rows_;
  // For each row, the partners that are still to come, and how many went before.
  std::vector<std::span<const duckdb::sel_t>> waiting_;
  std::vector<size_t> tried_;
  std::vector<bool> matched_;
  size_t turn_ = 0;
  bool done_ = false;
};

}  // namespace spanwise
