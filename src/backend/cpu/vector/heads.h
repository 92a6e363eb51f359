// What happens to one head's vector before attention: its norm, its rotation, and storing it.
#pragma once

#include "backend/cpu/vector/math.h"

namespace spanwise::cpu {

template <class Isa>
struct Heads {
  using M = Math<Isa>;
  static constexpr int kLanes = Isa::kLanes;

  // out = in * scale, normalized if there is a norm, and padded with zeros.
  static void Take(const float* in, const HeadWork& work, const CpuNorm* norm, float scale,
                   float* out) {
    const int padded = work.kv.padded_width;
    std::memcpy(out, in, work.kv.shape.head_width * sizeof(float));
    std::fill(out + work.kv.shape.head_width, out + padded, 0.0F);
    if (norm) scale *= M::NormFactor(out, *norm);
    for (int i = 0; i < padded; i += kLanes) {
      const auto scaled = M::Load(out + i) * scale;
      M::Store(norm ? scaled * M::Load(norm->gains + i) : scaled, out + i);
    }
  }

  // RoPE, which pairs each element of the first half with its twin in the second.
  static void Rotate(const float* in, const CpuKvStore& kv, int position, float* out) {
    const int half = kv.shape.head_width / 2;
    const float* cosines = kv.Rotation(position);
    const float* sines = cosines + half;
    int i = 0;
    for (; i + kLanes <= half; i += kLanes) {
      const auto x = M::Load(in + i);
      const auto y = M::Load(in + half + i);
      M::Store(x * M::Load(cosines + i) - y * M::Load(sines + i), out + i);
      M::Store(y * M::Load(cosines + i) + x * M::Load(sines + i), out + half + i);
    }
    for (; i < half; ++i) {
      const float x = in[i];
      const float y = in[half + i];
      out[i] = x * cosines[i] - y * sines[i];
      out[half + i] = y * cosines[i] + x * sines[i];
    }
  }

  template <class Element>
  static void WriteKv(const HeadWork& work, const CpuBuffer& in, float* scratch) {
    const CpuKvStore& kv = work.kv;
    const int width = kv.shape.head_width;
    auto* narrowed = reinterpret_cast<Element*>(scratch + kv.padded_width);
    const auto narrow = [&](Element* to) {
      for (int i = 0; i < kv.padded_width; i += kLanes) M::Store(M::Load(scratch + i), to + i);
    };
    for (int row = work.rows.begin; row < work.rows.end; ++row) {
      const CpuAttentionPlan::Row& token = work.plan.rows[row];
      Take(in.Row(row) + work.kv_head * width, work, work.norm, 1, scratch);
      Rotate(scratch, kv, token.position, scratch);
      narrow(narrowed);
      auto* key = kv.Key<Element>(work.layer, work.kv_head, token.page);
      for (int i = 0; i < width; ++i) key[i * kKeyTile] = narrowed[i];

      Take(in.Row(row) + (kv.shape.kv_heads + work.kv_head) * width, work, nullptr, 1, scratch);
      narrow(kv.Value<Element>(work.layer, work.kv_head, token.page));
    }
  }
};

}  // namespace spanwise::cpu
