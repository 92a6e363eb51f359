// The number formats of matrix products, and how activations and weights get into them.
//
// A format says how kDepth inputs are multiplied into a vector of outputs: the types Activation,
// Weight, Weights and Sums, and the functions LoadWeights, Broadcast and Dot. One whose weights are
// bytes also gives kWeightOffset, which is added to each of them, and StoreActivations.
//
// In 8 bits, each group of activations and of weights goes through a Hadamard transform first. That
// leaves their dot product as it was, and spreads an outlier evenly over its group, where it would
// otherwise take the whole range and round its neighbours to zero.
#pragma once

#include "backend/cpu/vector/math.h"

namespace spanwise::cpu {

template <class Isa>
struct F32Format {
  using Activation = float;
  using Weight = float;
  using Weights = typename Isa::Floats;
  using Sums = typename Isa::Floats;
  static constexpr int kDepth = 1;

  static Weights LoadWeights(const Weight* from) { return Math<Isa>::Load(from); }
  static Weights Broadcast(const Activation* from) { return Math<Isa>::Splat(*from); }
  static Sums Dot(Sums sums, Weights weights, Weights activations) {
    return Isa::Fma(weights, activations, sums);
  }
};

template <class Isa, class Format>
struct Layout : Math<Isa> {
  using M = Math<Isa>;
  using M::kLanes;
  using typename M::Floats;
  using typename M::Ints;
  using Activation = typename Format::Activation;
  using Weight = typename Format::Weight;

  static constexpr bool kQuantized = sizeof(Weight) == 1;
  static constexpr int kOutputs = Isa::kTileVectors * kLanes;
  static constexpr int kScaleBytes = kQuantized ? sizeof(float) : 0;
  static constexpr int kPanelGroupBytes = kOutputs * (kGroup * sizeof(Weight) + kScaleBytes);

  struct alignas(64) Tile {
    Activation values[kTileRows][kGroup];
    float scales[kTileRows];
    // Where a row's integer sums start, so that the weights' offset cancels.
    int32_t starts[kTileRows];
  };

  static Tile* TilesOf(const CpuOperand& operand, int row) {
    return reinterpret_cast<Tile*>(operand.data) +
           int64_t{row / kTileRows} * DivideUp(operand.depth, kGroup);
  }

  // Puts one group of one row into `out`.
  static void PutGroup(const float* in, const CpuOperand& out, int row, int group) {
    Tile& tile = TilesOf(out, row)[group];
    const int slot = row % kTileRows;
    const int size = std::min(kGroup, out.depth - group * kGroup);
    if constexpr (kQuantized) {
      Ints rounded[kGroup / kLanes];
      tile.scales[slot] = Quantize(in, size, rounded);
      Ints sum{};
      for (int i = 0; i < size / kLanes; ++i) {
        Format::StoreActivations(rounded[i], tile.values[slot] + i * kLanes);
        sum += rounded[i];
      }
      tile.starts[slot] = -Format::kWeightOffset * M::SumOfLanes(sum);
    } else {
      std::memcpy(tile.values[slot], in, size * sizeof(float));
    }
  }

  static void Prepare(const CpuBuffer& in, int row, const CpuNorm* norm, const CpuOperand& out) {
    const float factor = norm ? M::NormFactor(in.Row(row), *norm) : 1;
    alignas(64) float normalized[kGroup];
    for (int start = 0; start < out.depth; start += kGroup) {
      const float* group = in.Row(row) + start;
      for (int i = 0; norm && i < std::min(kGroup, out.depth - start); i += kLanes) {
        M::Store(M::Load(group + i) * factor * M::Load(norm->gains + start + i), normalized + i);
      }
      PutGroup(norm ? normalized : group, out, row, start / kGroup);
    }
  }

  // Puts a padded row of weights into a panel, as its output number `output`.
  static void PackRow(const float* row, int depth, int output, std::byte* panel) {
    for (int start = 0; start < depth; start += kGroup, panel += kPanelGroupBytes) {
      const int size = std::min(kGroup, depth - start);
      Weight weights[kGroup];
      if constexpr (kQuantized) {
        Ints rounded[kGroup / kLanes];
        // Both transforms together multiply a dot product by `size`.
        const float scale = Quantize(row + start, size, rounded) / static_cast<float>(size);
        for (int i = 0; i < size / kLanes; ++i) {
          Isa::StoreBytes(rounded[i] + Format::kWeightOffset, weights + i * kLanes);
        }
        std::memcpy(panel + size * kOutputs + output * sizeof scale, &scale, sizeof scale);
      } else {
        std::memcpy(weights, row + start, size * sizeof(float));
      }
      Weight* to = reinterpret_cast<Weight*>(panel) + output * Format::kDepth;
      for (int i = 0; i < size; i += Format::kDepth) {
        std::memcpy(to + i * kOutputs, weights + i, Format::kDepth * sizeof(Weight));
      }
    }
  }

 private:
  // Transforms a group and rounds it to [-127, 127]. Returns the size of one unit.
  static float Quantize(const float* in, int size, Ints* out) {
    return size == kGroup ? Quantize<kGroup / kLanes>(in, out)
                          : Quantize<kGroup / 2 / kLanes>(in, out);
  }

  template <int kVectors>
  static float Quantize(const float* in, Ints* out) {
    Floats x[kVectors];
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) x[i] = MixLanes(M::Load(in + i * kLanes));
    MixVectors(x);
    Floats largest = M::Abs(x[0]);
    SPANWISE_UNROLL
    for (int i = 1; i < kVectors; ++i) largest = M::Max(largest, M::Abs(x[i]));
    // A NaN has spread over the group by now, and lives on in the unit.
    const float unit = M::MaxOfLanes(largest) / 127;
    const float inverse = unit > 1e-30F ? 1 / unit : 0;
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      out[i] = (Ints(x[i] * inverse + M::kRounder) & 0x7FFFFF) - 0x400000;
    }
    return unit;
  }

  // The stages of the transform that pair lanes of one vector.
  template <int kDistance = 1>
  static Floats MixLanes(Floats x) {
    if constexpr (kDistance == kLanes) {
      return x;
    } else {
      const Floats signs = (M::LaneNumbers() & kDistance) == 0 ? M::Splat(1) : M::Splat(-1);
      return MixLanes<2 * kDistance>(Isa::Fma(x, signs, M::template Swap<kDistance>(x)));
    }
  }

  // The stages that pair vectors.
  template <int kDistance = 1, int kVectors>
  [[gnu::always_inline]] static void MixVectors(Floats (&x)[kVectors]) {
    if constexpr (kDistance < kVectors) {
      SPANWISE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if ((i & kDistance) != 0) continue;
        const Floats sum = x[i] + x[i + kDistance];
        x[i + kDistance] = x[i] - x[i + kDistance];
        x[i] = sum;
      }
      MixVectors<2 * kDistance>(x);
    }
  }
};

}  // namespace spanwise::cpu
