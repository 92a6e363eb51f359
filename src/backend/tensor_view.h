#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace spanwise {

enum class DType { kF32, kF16, kBf16 };

inline int BytesOf(DType type) { return type == DType::kF32 ? 4 : 2; }

// A row-major matrix as a checkpoint stores it. A vector is one row. `data` need not be aligned.
struct TensorView {
  DType type = DType::kF32;
  int rows = 0;
  int columns = 0;
  const std::byte* data = nullptr;

  const std::byte* Row(int64_t row) const { return data + row * columns * BytesOf(type); }
};

}  // namespace spanwise
