// The kernels for AVX-512 with VNNI.
#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vl,avx512vnni,fma"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512bw,avx512dq,avx512vl,avx512vnni,fma")
#endif

#include "backend/cpu/vector/vector_kernels.h"

namespace spanwise::cpu {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 16;
  static constexpr int kTileVectors = 4;
  static constexpr int kPrefetchLevel = 2;
  static constexpr int PrefetchLead(int /*rows*/) { return 4096; }
  // GCC 12 warns of its own headers where these intrinsics are used without a mask.
  static constexpr __mmask16 kAll = 0xFFFF;

  static Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static bool AnyGreater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }

  static Floats LoadHalves(const void* from) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(static_cast<const __m256i_u*>(from)));
  }
  static Floats LoadBrains(const void* from) {
    const __m256i brains = _mm256_loadu_si256(static_cast<const __m256i_u*>(from));
    return Floats(Ints(_mm512_maskz_cvtepu16_epi32(kAll, brains)) << 16);
  }
  static Ints DotPairs(Ints sums, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
  static void StoreBytes(Ints vector, void* to) {
    _mm_storeu_si128(static_cast<__m128i_u*>(to),
                     _mm512_maskz_cvtepi32_epi8(kAll, __m512i(vector)));
  }
  template <class Vector>
  static void Keep(Vector& vector) {
    asm volatile("" : "+v"(vector));
  }

  // vpdpbusd multiplies unsigned bytes by signed ones, so the weights are stored 128 higher.
  struct Int8 {
    using Activation = int8_t;
    using Weight = uint8_t;
    using Weights = Ints;
    using Sums = Ints;
    static constexpr int kDepth = 4;
    static constexpr bool kInRuns = false;
    static constexpr int kWeightOffset = 128;

    static void StoreActivations(Ints vector, Activation* to) { StoreBytes(vector, to); }
    static Weights LoadWeights(const Weight* from) { return Ints(_mm512_load_si512(from)); }
    static Weights Broadcast(const Activation* from) {
      int32_t four;
      std::memcpy(&four, from, sizeof four);
      return Ints{} + four;
    }
    // With the intrinsic, GCC copies the sums between registers at every step.
    static Sums Dot(Sums sums, Weights weights, Weights activations) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
      return sums;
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

std::unique_ptr<Kernels> NewAvx512Kernels(Precision precision) {
  return NewKernels<Int8Kernels<Avx512>, F32Kernels<Avx512>>(precision);
}

}  // namespace spanwise::cpu

#endif
