// The number formats of matrix products, and how activations and weights get into them.
//
// A format says how kDepth inputs are multiplied into a vector of outputs: the types Activation,
// Weight, Weights and Sums, and the functions LoadWeights, Broadcast and Dot. One whose weights are
// bytes also gives kWeightOffset, which is added to each of them, and StoreActivations.
// With kInRuns, what runs.h asks for takes the place of LoadWeights, Broadcast and
// StoreActivations.
#pragma once

#include "backend/cpu/vector/runs.h"

namespace spanwise::cpu {

template <class Isa>
struct F32Format {
  using Activation = float;
  using Weight = float;
  using Weights = typename Isa::Floats;
  using Sums = typename Isa::Floats;
  static constexpr int kDepth = 1;
  static constexpr bool kInRuns = false;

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

  struct alignas(64) PlainTile {
    Activation values[kTileRows][kGroup];
    float scales[kTileRows];
    // Where a row's integer sums start, so that the weights' offset cancels.
    int32_t starts[kTileRows];
  };
  using Tile = std::conditional_t<Format::kInRuns, RunTile, PlainTile>;

  static Tile* TilesOf(const CpuOperand& operand, int row) {
    return reinterpret_cast<Tile*>(operand.data) +
           int64_t{row / kTileRows} * DivideUp(operand.depth, kGroup);
  }

  // Puts one group of one row into `out`.
  static void PutGroup(const float* in, const CpuOperand& out, int row, int group) {
    Tile& tile = TilesOf(out, row)[group];
    const int slot = row % kTileRows;
    const int size = std::min(kGroup, out.depth - group * kGroup);
    if constexpr (Format::kInRuns) {
      Runs<Isa>::PutActivations(in, size, tile, slot);
    } else if constexpr (kQuantized) {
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
        // Both transforms together multiply a dot product by `size`.
        const float scale = RoundWeights(row + start, size, weights) / static_cast<float>(size);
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
  // `out` has room for a whole group. Returns the size of one unit.
  static float RoundWeights(const float* in, int size, Weight* out) {
    if constexpr (Format::kInRuns) {
      return Runs<Isa>::RoundWeights(in, size, out);
    } else {
      Ints rounded[kGroup / kLanes];
      const float unit = Quantize(in, size, rounded);
      for (int i = 0; i < size / kLanes; ++i) {
        Isa::StoreBytes(rounded[i] + Format::kWeightOffset, out + i * kLanes);
      }
      return unit;
    }
  }

  // Transforms a group and rounds it to [-127, 127]. Returns the size of one unit.
  static float Quantize(const float* in, int size, Ints* out) {
    return size == kGroup ? Quantize<kGroup / kLanes>(in, out)
                          : Quantize<kGroup / 2 / kLanes>(in, out);
  }

  template <int kVectors>
  static float Quantize(const float* in, Ints* out) {
    Floats x[kVectors];
    Hadamard<Isa>::Transform(in, x);
    const float unit = Hadamard<Isa>::UnitOf(x);
    const float inverse = unit > 1e-30F ? 1 / unit : 0;
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) out[i] = M::Round(x[i] * inverse);
    return unit;
  }
};

}  // namespace spanwise::cpu
