// Arithmetic on vectors of floats, for any instruction set.
//
// An instruction set `Isa` gives: the vector types Floats, Ints, Bits and Shorts, of kLanes lanes;
// kTileVectors, how many vectors wide a tile of kTileRows rows can be in its registers;
// PrefetchLead and kPrefetchLevel, how many bytes ahead and into which cache a few rows fetch their
// weights; Fma; AnyGreater; LoadHalves for f16; LoadBrains for bf16; DotPairs, which adds to each
// lane the products of its two 16-bit numbers; Keep, which stops the compiler from removing a
// value; and Int8, its way of multiplying 8-bit numbers, described in formats.h.
#pragma once

#include "backend/cpu/kernels.h"

// Unrolls the next loop wholly, so that an array that it indexes can live in registers.
#define SPANWISE_UNROLL _Pragma("GCC unroll 64")

namespace spanwise::cpu {

using Half = uint16_t;

inline constexpr float kLog2E = 1.44269504F;

template <class Isa>
struct Math {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Bits = typename Isa::Bits;
  static constexpr int kLanes = Isa::kLanes;

  // Adding this rounds to the nearest integer, and leaves that in the low bits.
  static constexpr float kRounder = 0x1.8p23F;

  static Floats Splat(float value) { return value - Floats{}; }

  static Floats Load(const float* from) {
    Floats vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }

  static void Store(Floats vector, float* to) { std::memcpy(to, &vector, sizeof vector); }
  // Each must be under 2^22 in size.
  static Ints Round(Floats vector) { return (Ints(vector + kRounder) & 0x7FFFFF) - 0x400000; }
  // The result is in the low 16 bits of each lane, and the rest are not 0.
  static Bits RoundProduct(Floats a, Floats b) { return Bits(Isa::Fma(a, b, Splat(kRounder))); }
  // Rounds to whole numbers, which must fit 16 bits.
  static void StoreShorts(Floats vector, void* to) {
    const auto shorts = __builtin_convertvector(Ints(vector + kRounder), typename Isa::Shorts);
    std::memcpy(to, &shorts, sizeof shorts);
  }

  static Floats Max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats Abs(Floats vector) { return Floats(Ints(vector) & 0x7FFFFFFF); }

  static Ints LaneNumbers() { return Count(std::make_integer_sequence<int, kLanes>()); }

  // Lane i of the result is lane i ^ kDistance.
  template <int kDistance, class Vector>
  static Vector Swap(Vector vector) {
    return Shuffle<kDistance>(vector, std::make_integer_sequence<int, kLanes>());
  }

  template <int kDistance = kLanes / 2, class Vector>
  static auto SumOfLanes(Vector vector) {
    if constexpr (kDistance == 0) {
      return vector[0];
    } else {
      return SumOfLanes<kDistance / 2>(vector + Swap<kDistance>(vector));
    }
  }

  template <int kDistance = kLanes / 2>
  static float MaxOfLanes(Floats vector) {
    if constexpr (kDistance == 0) {
      return vector[0];
    } else {
      return MaxOfLanes<kDistance / 2>(Max(vector, Swap<kDistance>(vector)));
    }
  }

  // 2^x to a relative 2e-7, for x up to 127. Exactly 0 below -80, which keeps denormals out.
  static Floats Exp2(Floats x) {
    const Floats rounded = x + kRounder;
    const Floats fraction = x - (rounded - kRounder);
    Floats power = Splat(0.00132647273F);
    power = Isa::Fma(power, fraction, Splat(0.00967151299F));
    power = Isa::Fma(power, fraction, Splat(0.0555073358F));
    power = Isa::Fma(power, fraction, Splat(0.240222424F));
    power = Isa::Fma(power, fraction, Splat(0.693147004F));
    power = Isa::Fma(power, fraction, Splat(1));
    return x < -80.0F ? Floats{} : power * Floats(((Ints(rounded) + 127) & 255) << 23);
  }

  // 2^x to a relative 1e-4, for x up to 127. Never under 2^-60.
  static Floats RoughExp2(Floats x) {
    x = Max(Splat(-60), x);
    const Floats rounded = x + kRounder;
    const Floats fraction = x - (rounded - kRounder);
    Floats power = Splat(0.0551716685F);
    power = Isa::Fma(power, fraction, Splat(0.242611125F));
    power = Isa::Fma(power, fraction, Splat(0.693260968F));
    power = Isa::Fma(power, fraction, Splat(0.999928057F));
    return Floats(Bits(power) + (Bits(rounded) << 23));
  }

  static Floats Silu(Floats x) {
    const Floats exponent = x * -kLog2E;
    return x / (Exp2(exponent > 80.0F ? Splat(80) : exponent) + 1.0F);
  }

  // With the error function of Abramowitz and Stegun, 7.1.26, which is good to 1.5e-7.
  static Floats Gelu(Floats x) {
    const Floats z = Abs(x) * 0.707106781F;
    const Floats t = 1.0F / Isa::Fma(z, Splat(0.3275911F), Splat(1));
    Floats series = Splat(1.061405429F);
    for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
      series = Isa::Fma(series, t, Splat(term));
    }
    const Floats tail = series * t * Exp2(z * z * -kLog2E) * 0.5F;
    return x * (x < 0.0F ? tail : 1.0F - tail);
  }

  // The row is padded with zeros to whole vectors, and stays so.
  static void LayerNorm(const CpuNorm& norm, float* row) {
    Floats sum{};
    for (int i = 0; i < norm.width; i += kLanes) sum += Load(row + i);
    const float mean = SumOfLanes(sum) / static_cast<float>(norm.width);
    for (int i = 0; i < norm.width; i += kLanes) {
      Store(LaneNumbers() < norm.width - i ? Load(row + i) - mean : Floats{}, row + i);
    }
    const float factor = NormFactor(row, norm);
    for (int i = 0; i < norm.width; i += kLanes) {
      Store(Isa::Fma(Load(row + i) * factor, Load(norm.gains + i), Load(norm.biases + i)), row + i);
    }
  }

  // What an RMS norm multiplies a row by. The row is padded with zeros to whole vectors.
  static float NormFactor(const float* row, const CpuNorm& norm) {
    return 1 /
           std::sqrt(SumOfSquares(row, norm.width) / static_cast<float>(norm.width) + norm.epsilon);
  }

  static float SumOfSquares(const float* row, int width) {
    Floats squares{};
    for (int i = 0; i < width; i += kLanes)
      squares = Isa::Fma(Load(row + i), Load(row + i), squares);
    return SumOfLanes(squares);
  }

  static void Widen(const TensorView& tensor, int row, float* out) {
    if (tensor.type == DType::kFp8) return WidenRow(tensor, row, out);
    const std::byte* in = tensor.Row(row);
    if (tensor.type == DType::kF32) {
      std::memcpy(out, in, tensor.columns * sizeof(float));
      return;
    }
    const auto load = [&](const void* from) {
      return tensor.type == DType::kF16 ? Isa::LoadHalves(from) : Isa::LoadBrains(from);
    };
    int i = 0;
    for (; i + kLanes <= tensor.columns; i += kLanes) Store(load(in + i * sizeof(Half)), out + i);
    Half rest[kLanes] = {};
    std::memcpy(rest, in + i * sizeof(Half), (tensor.columns - i) * sizeof(Half));
    const Floats widened = load(rest);
    std::memcpy(out + i, &widened, (tensor.columns - i) * sizeof(float));
  }

 private:
  template <int... kLane>
  static Ints Count(std::integer_sequence<int, kLane...> /*lanes*/) {
    return Ints{kLane...};
  }
  template <int kDistance, class Vector, int... kLane>
  static Vector Shuffle(Vector vector, std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(vector, vector, (kLane ^ kDistance)...);
  }
};

// Calls body with `rows`, from 1 to kTileRows, as a compile-time constant.
template <int kRows = kTileRows, class Body>
void WithRows(int rows, const Body& body) {
  if (rows == kRows) {
    body(std::integral_constant<int, kRows>());
  } else if constexpr (kRows > 1) {
    WithRows<kRows - 1>(rows, body);
  }
}

}  // namespace spanwise::cpu
