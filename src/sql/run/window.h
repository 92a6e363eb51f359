#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "sql/run/evaluator.h"

namespace spanwise {

// Some rows of the driver, sorted so that documents that begin alike are neighbours, and handed out
// in groups whose documents fit in KV memory together.
class Window {
 public:
  struct Group {
    RowNumbers numbers;
    double tokens = 0;
  };

  // `numbers` are the rows of `rows` that are in the window.
  Window(Workplace& place, const Workload& workload, duckdb::DataChunk& rows,
         const RowNumbers& numbers);

  bool empty() const { return next_ == entries_.size(); }
  // At least one row.
  Group Take(size_t most_rows);

 private:
  struct Entry {
    duckdb::sel_t number;
    std::vector<Token> first_document;
    int64_t other_tokens = 0;
  };

  std::vector<Entry> entries_;
  size_t next_ = 0;
  const double question_tokens_;
  double budget_ = std::numeric_limits<double>::infinity();
};

}  // namespace spanwise
