// In 8 bits, each group of activations and of weights goes through a Hadamard transform first. That
// only scales their dot product, and spreads an outlier evenly over its group, where it would
// otherwise take the whole range and round its neighbours to zero.
#pragma once

#include "backend/cpu/vector/math.h"

namespace spanwise::cpu {

template <class Isa>
class Hadamard {
  using M = Math<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

 public:
  template <int kVectors>
  [[gnu::always_inline]] static void Transform(const float* in, Floats (&x)[kVectors]) {
    SPANWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) x[i] = MixLanes(M::Load(in + i * kLanes));
    MixVectors(x);
  }

  // The unit in which the largest of a transformed group is 127.
  template <int kVectors>
  [[gnu::always_inline]] static float UnitOf(const Floats (&x)[kVectors]) {
    Floats largest = M::Abs(x[0]);
    SPANWISE_UNROLL
    for (int i = 1; i < kVectors; ++i) largest = M::Max(largest, M::Abs(x[i]));
    // A NaN has spread over the group by now, and lives on in the unit.
    return M::MaxOfLanes(largest) / 127;
  }

 private:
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
