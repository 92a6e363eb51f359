// How the CPU back end lays out what it stores. The arena of the back end owns the memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "base/rounding.h"

namespace spanwise::cpu {

// Rows are padded with zeros to a multiple of this, so that no loop over them has a remainder.
inline constexpr int kPadding = 64;
// The inputs of a product are rotated and scaled in groups of this many. The last may be half.
inline constexpr int kGroup = 128;
// A product takes this many rows through the weights at once.
inline constexpr int kTileRows = 6;
// Attention sums over a context in blocks of this many tokens, counted from its first.
inline constexpr int kBlock = 64;
// Keys are stored transposed, [key_words, kKeyTile], so that a vector holds several pages' keys.
inline constexpr int kKeyTile = 16;
// One head's KV for this many pages is contiguous, and so is all KV for them.
inline constexpr int kSlab = 256;

struct CpuBuffer final : Buffer {
  float* data = nullptr;
  int most_rows = 0;
  int rows = 0;
  int width = 0;
  int stride = 0;

  float* Row(int64_t row) const { return data + row * stride; }
};

// [rows / kTileRows, groups] tiles, each of kTileRows rows of one group with their scales.
struct CpuOperand final : Operand {
  std::byte* data = nullptr;
  int most_rows = 0;
  int rows = 0;
  int depth = 0;  // Padded.
};

// Panels of a few outputs each. A panel holds, group by group, weights in the order that the
// product reads them and then their scales. In a gated matrix, half of each panel is the gate's.
struct CpuMatrix final : Matrix {
  std::byte* data = nullptr;
  size_t panel_bytes = 0;
  int panels = 0;
  int depth = 0;  // Padded.
  const float* bias = nullptr;
};

struct CpuTable final : Table {
  TensorView view;
};

struct CpuNorm final : Norm {
  const float* gains = nullptr;  // Padded, like the next.
  const float* biases = nullptr;
  int width = 0;
  float epsilon = 0;
};

struct CpuOutput final : Output {
  TensorView rows;
  const CpuNorm* norm = nullptr;
  float scale = 1;
  // For the whole vocabulary: the same weights, and a few rows on their way through them.
  std::unique_ptr<Matrix> matrix;
  std::unique_ptr<Buffer> states;
  std::unique_ptr<Operand> normed;
  std::unique_ptr<Buffer> logits;
};

// KV is kept in words of 32 bits, typed as floats. A word is an f32, or else two whole numbers of
// 16 bits, and then a key's words end with the size of its unit and that of its value's.
struct KvWords {
  int key = 0;
  int value = 0;
};

// [slab, layer, head] of keys [kSlab / kKeyTile, words.key, kKeyTile] and then of values
// [kSlab, words.value].
struct CpuKvStore final : KvStore {
  AttentionShape shape;
  int padded_width = 0;
  KvWords words;
  float* data = nullptr;
  std::vector<bool> is_populated;  // For each slab.
  // For each position so far, cosines and then sines, [head_width].
  std::vector<float> rotations;

  float* Slab(int layer, int head, int page) const {
    const int64_t slab = (int64_t{page / kSlab} * shape.layers + layer) * shape.kv_heads + head;
    return data + slab * kSlab * (words.key + words.value);
  }
  // The words of a key lie kKeyTile apart.
  float* Key(int layer, int head, int page) const {
    const int lane = page % kKeyTile;
    return Slab(layer, head, page) + (page % kSlab - lane) * words.key + lane;
  }
  float* Value(int layer, int head, int page) const {
    return Slab(layer, head, page) + kSlab * words.key + page % kSlab * words.value;
  }
  const float* Rotation(int64_t position) const {
    return rotations.data() + position * shape.head_width;
  }
};

struct Range {
  int begin = 0;
  int end = 0;
};

// Part number `index` of [0, total), in parts of `size`.
inline Range Part(int index, int size, int total) {
  return {index * size, std::min(total, (index + 1) * size)};
}

struct CpuAttentionPlan final : AttentionPlan {
  struct Row {
    int chunk;
    int position;
    int page;
    int visible;  // How many tokens of the context it attends to.
  };
  struct Context {
    std::vector<Extent> extents;
    std::vector<int> ends;  // Tokens up to the end of each extent.
    int shared;             // Leading tokens in common with the chunk before.
    int surveyed;
  };
  std::vector<Row> rows;
  std::vector<Context> contexts;
  // Rows that go through the KV together.
  std::vector<Range> bands;
};

// The back end is given only what it has made.
inline CpuBuffer& Own(Buffer& buffer) { return static_cast<CpuBuffer&>(buffer); }
inline CpuOperand& Own(Operand& operand) { return static_cast<CpuOperand&>(operand); }
inline CpuKvStore& Own(KvStore& kv) { return static_cast<CpuKvStore&>(kv); }
inline const CpuBuffer& Own(const Buffer& buffer) { return static_cast<const CpuBuffer&>(buffer); }
inline const CpuOperand& Own(const Operand& operand) {
  return static_cast<const CpuOperand&>(operand);
}
inline const CpuMatrix& Own(const Matrix& matrix) { return static_cast<const CpuMatrix&>(matrix); }
inline const CpuTable& Own(const Table& table) { return static_cast<const CpuTable&>(table); }
inline const CpuNorm* Own(const Norm* norm) { return static_cast<const CpuNorm*>(norm); }
inline const CpuAttentionPlan& Own(const AttentionPlan& plan) {
  return static_cast<const CpuAttentionPlan&>(plan);
}

}  // namespace spanwise::cpu
