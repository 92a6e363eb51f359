#pragma once

#include <cstdint>

namespace spanwise {

// An index into a model's vocabulary.
using Token = int32_t;

}  // namespace spanwise
