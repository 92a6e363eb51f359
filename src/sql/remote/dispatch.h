// With `endpoint`, rows go to the servers with the program that they have still to go through. The
// servers make all the calls that it needs, in one round trip. The stages then run here as ever,
// and find their answers known. So a routine can change cost, and never a result.
#pragma once

#include <vector>

#include "sql/remote/outline.h"

namespace spanwise {

struct Dispatched {
  // The first stage whose calls have not been made.
  size_t end = 0;
  // If the rows have too many pairs, nothing is sent, and each of these should be on its own.
  std::vector<RowNumbers> slices;
};

Dispatched Dispatch(const Stages& stages, size_t begin, duckdb::DataChunk& rows);

}  // namespace spanwise
