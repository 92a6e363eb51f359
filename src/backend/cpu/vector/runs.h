// 8-bit products for AVX2, whose byte multiplication adds each two products in 16 bits.
//
// A run is eight inputs whose products are summed in 16 bits. The rounding keeps that sum exact:
// - Weights are stored 128 higher, so under 256. Neither of a pair of activations, nor their sum,
//   is over 128 in size. So the instruction never saturates.
// - A run's sum starts at -128 times its activations, which cancels the offset, and may wrap on the
//   way. It ends at a dot product, and that is at most the product of the two runs' Euclidean
//   lengths, which are limited.
// To win back the precision, each run of activations has a unit of its own: a whole factor times
// its group's. The instruction that widens the sum to 32 bits multiplies by the factor for free.
//
// Each lane of a transformed group's 16 vectors holds two runs, which make a stage. They are summed
// side by side, in the halves of a word, with a pair of each at each step.
#pragma once

#include "backend/cpu/vector/hadamard.h"

namespace spanwise::cpu {

inline constexpr int kRun = 8;
inline constexpr int kRunSteps = kRun / 2;
inline constexpr int kStageInputs = 2 * kRun;

struct alignas(64) RunTile {
  struct Row {
    int32_t inputs[kRunSteps];
    int32_t starts;
    int32_t factors;
  };
  Row stages[kGroup / kStageInputs][kTileRows];
  float scales[kTileRows];
};

// Isa gives Sqrt. Its Int8 gives Two, a panel's vectors; Begin and Continue, the steps; and Scale.
template <class Isa>
class Runs {
  using M = Math<Isa>;
  using Format = typename Isa::Int8;
  using Two = typename Format::Two;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Bits = typename Isa::Bits;
  using Group = Floats[kGroup / Isa::kLanes];
  static_assert(kGroup / Isa::kLanes == kStageInputs);

  // The limits on a run's length, shared between the two sides so that real models lose least.
  static constexpr float kWeightLength = 195;
  static constexpr float kActivationLength = 168;
  static_assert(kWeightLength * kActivationLength < 1 << 15);
  // Rounding lengthens a run by at most √8 / 2.
  static constexpr float kSlack = 1.5F;
  // A group's 16 runs then sum to less than 2^31.
  static constexpr float kLargestFactor = 2048;
  // Inputs whose squares vanish have no length, and so must round to 0. Those whose squares
  // overflow, from about 1e17, give NaN. A NaN stays in a unit by being first in std::max.
  static constexpr float kLeastUnit = 1e-18F;

 public:
  // Fills a whole group, in the order of the steps. Returns the size of one unit.
  static float RoundWeights(const float* in, int size, uint8_t* out) {
    Group x;
    Transform(in, size, x);
    const float longest = M::MaxOfLanes(M::Max(Length(x), Length(x + kRun)));
    const float unit =
        std::max({Hadamard<Isa>::UnitOf(x), longest * (1 / (kWeightLength - kSlack)), kLeastUnit});
    Bits rounded[kStageInputs];
    SPANWISE_UNROLL
    for (int i = 0; i < kStageInputs; ++i) {
      rounded[i] = M::RoundProduct(x[i], M::Splat(1 / unit)) + Format::kWeightOffset;
    }
    int32_t words[Isa::kLanes][kRunSteps];
    SPANWISE_UNROLL
    for (int step = 0; step < kRunSteps; ++step) {
      const Ints lanes = Words(rounded, step);
      SPANWISE_UNROLL
      for (int stage = 0; stage < Isa::kLanes; ++stage) words[stage][step] = lanes[stage];
    }
    std::memcpy(out, words, sizeof words);
    return unit;
  }

  static void PutActivations(const float* in, int size, RunTile& tile, int slot) {
    Group x;
    Transform(in, size, x);
    const Floats finest[2] = {FinestUnit(x), FinestUnit(x + kRun)};
    const float unit = tile.scales[slot] =
        std::max(M::MaxOfLanes(M::Max(finest[0], finest[1])) / kLargestFactor, kLeastUnit);

    Bits rounded[kStageInputs];
    Ints factors[2];
    Bits starts[2] = {};
    SPANWISE_UNROLL
    for (int run = 0; run < 2; ++run) {
      // Upwards, so that the run's unit is never finer than it may be.
      factors[run] = M::Round(finest[run] / unit) + 1;
      const Floats inverse = 1 / (__builtin_convertvector(factors[run], Floats) * unit);
      SPANWISE_UNROLL
      for (int i = run * kRun; i < (run + 1) * kRun; ++i) {
        rounded[i] = M::RoundProduct(x[i], inverse);
        starts[run] -= rounded[i];
      }
    }
    const Ints words[] = {
        Words(rounded, 0),
        Words(rounded, 1),
        Words(rounded, 2),
        Words(rounded, 3),
        Join(starts[0] * Format::kWeightOffset, starts[1] * Format::kWeightOffset),
        Join(Bits(factors[0]), Bits(factors[1]))};
    SPANWISE_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) {
      tile.stages[i][slot] = {
          {words[0][i], words[1][i], words[2][i], words[3][i]}, words[4][i], words[5][i]};
    }
  }

  // Of one group of `size` inputs, at least three stages. Calls fetch() once for each stage.
  template <int kRows, class Fetch>
  [[gnu::always_inline]] static void Sum(const RunTile& tile, const uint8_t* panel, int size,
                                         const Fetch& fetch, Ints (&sums)[kRows][2]) {
    const auto* weights = reinterpret_cast<const Two*>(panel);
    const auto* stage = tile.stages;
    const auto* last = stage + size / kStageInputs - 1;
    constexpr auto kEach = std::make_integer_sequence<int, kRows>();
    // The runs take all the registers. Hiding this address stops GCC from trying to use some.
    Ints memory[kRows][2];
    Ints(*so_far)[2] = memory;
    asm volatile("" : "+r"(so_far));

    fetch();
    Stage(*stage++, weights, kEach, [&](int row, int i, Ints sum) { so_far[row][i] = sum; });
    do {
      asm volatile("" : "+r"(so_far));
      fetch();
      Stage(*stage, weights += kRunSteps, kEach,
            [&](int row, int i, Ints sum) { so_far[row][i] += sum; });
    } while (++stage < last);
    asm volatile("" : "+r"(so_far));
    fetch();
    Stage(*stage, weights + kRunSteps, kEach,
          [&](int row, int i, Ints sum) { sums[row][i] = so_far[row][i] + sum; });
  }

 private:
  // Calls take(row, vector, sum). With loops in place of the packs, GCC stores the runs.
  template <int... kRow, class Take>
  [[gnu::always_inline]] static void Stage(const RunTile::Row* rows, const Two* weights,
                                           std::integer_sequence<int, kRow...> /*rows*/,
                                           const Take& take) {
    Two loaded = weights[0];
    Two runs[] = {Format::Begin(rows[kRow].starts, loaded, rows[kRow].inputs[0])...};
    SPANWISE_UNROLL
    for (int step = 1; step < kRunSteps; ++step) {
      loaded = weights[step];
      ((runs[kRow] = Format::Continue(runs[kRow], loaded, rows[kRow].inputs[step])), ...);
    }
    (End(runs[kRow], rows[kRow].factors, kRow, take), ...);
  }

  template <class Take>
  [[gnu::always_inline]] static void End(Two runs, int32_t factors, int row, const Take& take) {
    take(row, 0, Format::Scale(runs.left, Ints{} + factors));
    take(row, 1, Format::Scale(runs.right, Ints{} + factors));
  }

  // A half group has four stages: stage i takes the runs of lanes i and i + 4.
  [[gnu::always_inline]] static void Transform(const float* in, int size, Group& x) {
    if (size == kGroup) return Hadamard<Isa>::Transform(in, x);
    Floats half[kRun];
    Hadamard<Isa>::Transform(in, half);
    SPANWISE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      x[i] = half[i];
      x[kRun + i] = M::template Swap<Isa::kLanes / 2>(half[i]);
    }
  }

  [[gnu::always_inline]] static Floats Length(const Floats* run) {
    Floats squares{};
    SPANWISE_UNROLL
    for (int i = 0; i < kRun; ++i) squares = Isa::Fma(run[i], run[i], squares);
    return Isa::Sqrt(squares);
  }

  // The least unit in which a run of activations keeps within the limits on pairs and on length.
  // Rounding can take a pair's sum from 127 to 128.
  [[gnu::always_inline]] static Floats FinestUnit(const Floats* run) {
    Floats largest{};
    SPANWISE_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      const Floats either = M::Max(M::Abs(run[i]), M::Abs(run[i + 1]));
      largest = M::Max(largest, M::Max(either, M::Abs(run[i] + run[i + 1])));
    }
    return M::Max(largest * (1.0F / 127), Length(run) * (1 / (kActivationLength - kSlack)));
  }

  static Ints Join(Bits low, Bits high) { return Ints((low & 0xFFFF) | high << 16); }

  // The four bytes that a step takes, of each stage.
  [[gnu::always_inline]] static Ints Words(const Bits* rounded, int step) {
    const Bits* pair = rounded + 2 * step;
    return Join((pair[0] & 0xFF) | pair[1] << 8, (pair[kRun] & 0xFF) | pair[kRun + 1] << 8);
  }
};

}  // namespace spanwise::cpu
