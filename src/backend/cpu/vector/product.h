// Matrix products. An output is the sum of its groups in order, and in 8 bits the sum within a
// group is an exact integer, so the result is the same whatever rows share its tile.
#pragma once

#include "backend/cpu/vector/formats.h"

namespace spanwise::cpu {

template <class Isa, class Format>
class Products {
  using L = Layout<Isa, Format>;
  using Floats = typename Isa::Floats;
  using Sums = typename Format::Sums;
  using Tile = typename L::Tile;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kVectors = Isa::kTileVectors;
  static constexpr int kOutputs = L::kOutputs;

 public:
  static void Multiply(const Product& product, const CpuBuffer& out) {
    ForEachRow(product, &out, [&](int row, int panel, const Floats* totals) {
      for (int i = 0, at = panel * kOutputs; i < kVectors; ++i, at += kLanes) {
        L::Store(Biased(totals[i], product.matrix, at), out.Row(row) + at);
      }
    });
  }

  static void MultiplyAdd(const Product& product, float scale, const CpuBuffer& out) {
    ForEachRow(product, &out, [&](int row, int panel, const Floats* totals) {
      for (int i = 0, at = panel * kOutputs; i < kVectors; ++i, at += kLanes) {
        float* to = out.Row(row) + at;
        L::Store(Isa::Fma(Biased(totals[i], product.matrix, at), L::Splat(scale), L::Load(to)), to);
      }
    });
  }

  static void MultiplyGated(const Product& product, const CpuOperand& out, float* scratch) {
    const auto group_of = [&](int row) { return scratch + (row - product.rows.begin) * kGroup; };
    ForEachRow(product, nullptr, [&](int row, int panel, const Floats* totals) {
      float* to = group_of(row) + (panel - product.panels.begin) * kOutputs / 2;
      for (int i = 0; i < kVectors / 2; ++i) {
        L::Store(L::Silu(totals[i]) * totals[i + kVectors / 2], to + i * kLanes);
      }
    });
    for (int row = product.rows.begin; row < product.rows.end; ++row) {
      L::PutGroup(group_of(row), out, row, product.panels.begin * kOutputs / 2 / kGroup);
    }
  }

 private:
  // Weights are read in strides of this many inputs, with one round of prefetches for each.
  static constexpr int kStrideBytes = 256;
  static constexpr int kStride = kStrideBytes / (kOutputs * sizeof(typename Format::Weight));
  static_assert(!Format::kInRuns || kStride == kStageInputs);

  // Weights that are fetched from memory while earlier ones are multiplied.
  struct Lookahead {
    const std::byte* next;
    int step;  // Bytes for each stride.
  };

  // A line at a time is the next panel's, which must not crowd this one out of the first cache.
  template <int kLines>
  [[gnu::always_inline]] static Lookahead Fetch(Lookahead ahead) {
    SPANWISE_UNROLL
    for (int i = 0; i < kLines; ++i)
      __builtin_prefetch(ahead.next + i * 64, 0, kLines > 1 ? Isa::kPrefetchLevel : 2);
    return {ahead.next + ahead.step, ahead.step};
  }

  static Floats Biased(Floats totals, const CpuMatrix& matrix, int output) {
    return matrix.bias ? totals + L::Load(matrix.bias + output) : totals;
  }

  // Calls finish(row, panel, totals) for each row and panel. Their place in `out`, if there is one,
  // is fetched while they are computed.
  template <class Finish>
  static void ForEachRow(const Product& product, const CpuBuffer* out, const Finish& finish) {
    const CpuMatrix& matrix = product.matrix;
    const int tiles = DivideUp(product.rows.end - product.rows.begin, kTileRows);
    const size_t lead = Isa::PrefetchLead(product.rows.end - product.rows.begin);
    for (int panel = product.panels.begin; panel < product.panels.end; ++panel) {
      const std::byte* weights = matrix.data + panel * matrix.panel_bytes;
      for (int tile = 0; tile < tiles; ++tile) {
        // A single tile runs just behind its own prefetches. Several share those of the next panel.
        const Lookahead ahead = {
            weights + (tiles == 1 ? lead : matrix.panel_bytes + matrix.panel_bytes * tile / tiles),
            DivideUp(kStrideBytes, tiles)};
        const int first = product.rows.begin + tile * kTileRows;
        const int rows = std::min(kTileRows, product.rows.end - first);
        for (int row = first; out != nullptr && row < first + rows; ++row) {
          for (int at = 0; at < kOutputs; at += 16)
            __builtin_prefetch(out->Row(row) + panel * kOutputs + at, 1);
        }
        Floats totals[kTileRows][kVectors];
        WithRows(rows, [&](auto count) {
          const Tile* in = L::TilesOf(product.in, first);
          if (tiles < 4) {
            MultiplyTile<count(), 4>(in, weights, matrix.depth, ahead, totals);
          } else {
            MultiplyTile<count(), 1>(in, weights, matrix.depth, ahead, totals);
          }
        });
        for (int row = 0; row < rows; ++row) finish(first + row, panel, totals[row]);
      }
    }
  }

  template <int kRows, int kPrefetches>
  [[gnu::noinline]] static void MultiplyTile(const Tile* in, const std::byte* panel, int depth,
                                             Lookahead ahead, Floats (*totals)[kVectors]) {
    SPANWISE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) totals[i / kVectors][i % kVectors] = Floats{};
    for (; depth > 0; depth -= kGroup, ++in, panel += L::kPanelGroupBytes) {
      Sums sums[kRows][kVectors];
      const auto* weights = reinterpret_cast<const typename Format::Weight*>(panel);
      if constexpr (Format::kInRuns) {
        const auto fetch = [&] { ahead = Fetch<kPrefetches>(ahead); };
        Runs<Isa>::Sum(*in, weights, std::min(depth, kGroup), fetch, sums);
        weights += std::min(depth, kGroup) * kOutputs;
      } else {
        SPANWISE_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {
          sums[i / kVectors][i % kVectors] = Start(*in, i / kVectors);
        }
        const typename Format::Activation* inputs = in->values[0];
        for (const auto* end = inputs + std::min(depth, kGroup); inputs < end;) {
          ahead = Fetch<kPrefetches>(ahead);
          SPANWISE_UNROLL
          for (int k = 0; k < kStride; k += Format::kDepth) {
            Step(inputs + k, weights + k * kOutputs, sums);
          }
          inputs += kStride;
          weights += kStride * kOutputs;
        }
      }
      ahead.next += ahead.step * L::kScaleBytes * kOutputs / kStrideBytes;
      AddGroup(sums, *in, reinterpret_cast<const float*>(weights), totals);
    }
  }

  template <int kRows>
  [[gnu::always_inline]] static void AddGroup(const Sums (&sums)[kRows][kVectors], const Tile& in,
                                              const float* weight_scales,
                                              Floats (*totals)[kVectors]) {
    // Or else GCC keeps a second copy of the totals on the stack, and stores both.
    asm volatile("" : "+r"(totals));
    Floats scales[kVectors];
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      scales[i] = L::kQuantized ? L::Load(weight_scales + i * kLanes) : Floats{};
    SPANWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats scale = L::Splat(in.scales[row]);
      SPANWISE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Floats sum = __builtin_convertvector(sums[row][i], Floats);
        totals[row][i] =
            L::kQuantized ? Isa::Fma(sum, scales[i] * scale, totals[row][i]) : sum + totals[row][i];
      }
    }
  }

  static Sums Start(const Tile& tile, int row) {
    if constexpr (L::kQuantized) {
      if constexpr (Format::kWeightOffset != 0) return Sums{} + tile.starts[row];
    }
    return Sums{};
  }

  template <int kRows>
  [[gnu::always_inline]] static void Step(const typename Format::Activation* inputs,
                                          const typename Format::Weight* from,
                                          Sums (&sums)[kRows][kVectors]) {
    typename Format::Weights weights[kVectors];
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      weights[i] = Format::LoadWeights(from + i * kLanes * Format::kDepth);
    }
    SPANWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto input = Format::Broadcast(inputs + row * kGroup);
      SPANWISE_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums[row][i] = Format::Dot(sums[row][i], weights[i], input);
    }
  }
};

}  // namespace spanwise::cpu
