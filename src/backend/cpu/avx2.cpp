// The kernels for AVX2.
#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "backend/cpu/vector/vector_kernels.h"

namespace spanwise::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 8;
  static constexpr int kTileVectors = 2;
  // The fastest on Zen 3, where one row decodes 10% slower with a lead of 4 KB.
  static constexpr int kPrefetchLevel = 3;
  static constexpr int PrefetchLead(int rows) { return 512 + 256 * rows; }

  static __m128i Load16(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }

  static Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats Sqrt(Floats vector) { return _mm256_sqrt_ps(vector); }
  static bool AnyGreater(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)) != 0; }

  static Floats LoadHalves(const void* from) { return _mm256_cvtph_ps(Load16(from)); }
  static Floats LoadBrains(const void* from) {
    return Floats(Ints(_mm256_cvtepu16_epi32(Load16(from))) << 16);
  }
  // With intrinsics, GCC reorders the additions and runs out of registers.
  static Ints DotPairs(Ints sums, Ints a, Ints b) {
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
  }
  template <class Vector>
  static void Keep(Vector& vector) {
    asm volatile("" : "+x"(vector));
  }

  // vpmaddubsw multiplies twice as many numbers as vpmaddwd, but its sums have only 16 bits.
  struct Int8 {
    using Activation = int8_t;
    using Weight = uint8_t;
    using Weights = Ints;
    using Sums = Ints;
    static constexpr int kDepth = 4;
    static constexpr int kWeightOffset = 128;
    static constexpr bool kInRuns = true;

    struct Two {
      Ints left, right;
    };

    // The bare instructions, for their peak rate.
    static Sums Dot(Sums sums, Weights weights, Weights activations) {
      Ints products;
      asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+x"(sums), "=&x"(products)
          : "x"(weights), "x"(activations));
      return sums;
    }
    // A tile's runs leave four registers, which is enough only in just this order.
    static Two Begin(const int32_t& starts, Two weights, const int32_t& inputs) {
      Ints left, right, word;
      asm volatile(
          "vpbroadcastd %[inputs], %[word]\n"
          "vpmaddubsw %[word], %[w0], %[left]\n"
          "vpmaddubsw %[word], %[w1], %[right]\n"
          "vpbroadcastd %[starts], %[word]\n"
          "vpaddw %[word], %[left], %[left]\n"
          "vpaddw %[word], %[right], %[right]"
          : [left] "=&x"(left), [right] "=&x"(right), [word] "=&x"(word)
          : [w0] "x"(weights.left), [w1] "x"(weights.right), [inputs] "m"(inputs),
            [starts] "m"(starts));
      return {left, right};
    }
    static Two Continue(Two runs, Two weights, const int32_t& inputs) {
      Ints left = runs.left, right = runs.right, word, products;
      asm volatile(
          "vpbroadcastd %[inputs], %[word]\n"
          "vpmaddubsw %[word], %[w0], %[products]\n"
          "vpmaddubsw %[word], %[w1], %[word]\n"
          "vpaddw %[products], %[left], %[left]\n"
          "vpaddw %[word], %[right], %[right]"
          : [left] "+x"(left), [right] "+x"(right), [word] "=&x"(word), [products] "=&x"(products)
          : [w0] "x"(weights.left), [w1] "x"(weights.right), [inputs] "m"(inputs));
      return {left, right};
    }
    static Ints Scale(Ints runs, Ints factors) {
      return Ints(_mm256_madd_epi16(__m256i(runs), __m256i(factors)));
    }
  };
};

}  // namespace
}  // namespace spanwise::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

namespace spanwise::cpu {

std::unique_ptr<Kernels> NewAvx2Kernels(Precision precision) {
  return NewKernels<Int8Kernels<Avx2>, F32Kernels<Avx2>>(precision);
}

}  // namespace spanwise::cpu

#endif
