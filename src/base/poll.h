#pragma once

#include <functional>

namespace spanwise {

// Long calls invoke this on the caller's own thread, many times a second. It may report progress,
// and it stops the call by throwing: the exception reaches the caller and the work is dropped.
using Poll = std::function<void()>;

inline void NeverStop() {}

}  // namespace spanwise
