// The kernels for any processor, in the compiler's own 128-bit vectors.
#include "backend/cpu/kernels.h"
#include "backend/cpu/vector/vector_kernels.h"

namespace spanwise::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  using Shorts = uint16_t __attribute__((vector_size(8)));
  static constexpr int kLanes = 4;
  static constexpr int kTileVectors = 2;
  static constexpr int kPrefetchLevel = 2;
  static constexpr int PrefetchLead(int /*rows*/) { return 4096; }

  static Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static bool AnyGreater(Floats a, Floats b) {
    const Ints greater = a > b;
    return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
  }

  static Bits LoadShorts(const void* from) {
    Shorts shorts;
    std::memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, Bits);
  }
  static Floats LoadBrains(const void* from) { return Floats(LoadShorts(from) << 16); }

  // The exponents of f16 and f32 differ by 112. Below 2^-14, an f16 counts units of 2^-24, as the
  // last bits of an f32 near 0.5 do.
  static Floats LoadHalves(const void* from) {
    const Bits half = LoadShorts(from);
    const Bits size = half & 0x7FFF;
    Bits bits = (size << 13) + (112 << 23);
    bits = size < 0x400 ? Bits(Floats(size | 0x3F000000) - 0.5F) : bits;
    bits = size >= 0x7C00 ? bits | 0x7F800000 : bits;
    return Floats(bits | (half & 0x8000) << 16);
  }
  static Ints DotPairs(Ints sums, Ints a, Ints b) {
    const auto low = [](Ints pairs) { return Bits(Ints(Bits(pairs) << 16) >> 16); };
    return Ints(Bits(sums) + low(a) * low(b) + Bits(a >> 16) * Bits(b >> 16));
  }
  static void StoreBytes(Ints vector, int8_t* to) {
    for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(vector[i]);
  }
  template <class Vector>
  static void Keep(Vector& vector) {
#if defined(__x86_64__)
    asm volatile("" : "+x"(vector));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(vector));
#else
    asm volatile("" : "+m"(vector));
#endif
  }

  // A group's sum stays below 2^24, so floats hold it exactly.
  struct Int8 {
    using Activation = float;
    using Weight = int8_t;
    using Weights = Floats;
    using Sums = Floats;
    static constexpr int kDepth = 1;
    static constexpr bool kInRuns = false;
    static constexpr int kWeightOffset = 0;

    static void StoreActivations(Ints vector, Activation* to) {
      const Floats floats = __builtin_convertvector(vector, Floats);
      std::memcpy(to, &floats, sizeof floats);
    }
    // Repeats each byte over its lane and shifts it down, which every vector unit does quickly.
    static Weights LoadWeights(const Weight* from) {
      using Bytes = int8_t __attribute__((vector_size(16)));
      using Pairs = int16_t __attribute__((vector_size(16)));
      int32_t four;
      std::memcpy(&four, from, sizeof four);
      const auto bytes = Bytes(Ints{four});
      const auto pairs = Pairs(
          __builtin_shufflevector(bytes, bytes, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7));
      const auto lanes = Ints(__builtin_shufflevector(pairs, pairs, 0, 0, 1, 1, 2, 2, 3, 3));
      return __builtin_convertvector(lanes >> 24, Floats);
    }
    static Weights Broadcast(const Activation* from) { return *from - Floats{}; }
    static Sums Dot(Sums sums, Weights weights, Weights activations) {
      return weights * activations + sums;
    }
  };
};

}  // namespace

std::unique_ptr<Kernels> NewPortableKernels(Precision precision) {
  return NewKernels<Int8Kernels<Portable>, F32Kernels<Portable>>(precision);
}

}  // namespace spanwise::cpu
