#pragma once

#include <cstdint>

namespace spanwise {

// A run of consecutive KV pages. A page holds one token's keys and values, for every layer.
struct Extent {
  int32_t first = 0;
  int32_t count = 0;
  // How much later these tokens stand in the reader's context than where their keys were made.
  int32_t shift = 0;

  bool operator==(const Extent&) const = default;
};

}  // namespace spanwise
