// Kernels, for one instruction set and one number format.
#pragma once

#include "backend/cpu/vector/attention.h"
#include "backend/cpu/vector/product.h"

namespace spanwise::cpu {

template <class Isa, class Format>
class VectorKernels final : public Kernels {
  using L = Layout<Isa, Format>;
  static constexpr bool kShort = L::kQuantized;

 public:
  Sizes sizes() const override {
    return {L::kOutputs, sizeof(typename Format::Weight), L::kScaleBytes, sizeof(typename L::Tile),
            kShort};
  }

  void Widen(const TensorView& tensor, int row, float* out) const override {
    L::Widen(tensor, row, out);
  }

  void Pack(std::span<const WeightRow> rows, const CpuMatrix& matrix, int panel,
            float* scratch) const override {
    std::memset(scratch, 0, matrix.depth * sizeof(float));
    for (int i = 0; i < L::kOutputs; ++i) {
      // Padding keeps the zeros of new memory, and so a scale of 0.
      if (rows[i].tensor == nullptr) continue;
      L::Widen(*rows[i].tensor, rows[i].row, scratch);
      L::PackRow(scratch, matrix.depth, i, matrix.data + panel * matrix.panel_bytes);
    }
  }

  void Prepare(const CpuBuffer& in, Range rows, const CpuNorm* norm,
               const CpuOperand& out) const override {
    for (int row = rows.begin; row < rows.end; ++row) L::Prepare(in, row, norm, out);
  }

  void ApplyLayerNorm(const CpuNorm& norm, float* row) const override {
    Math<Isa>::LayerNorm(norm, row);
  }
  void ApplyGelu(std::span<float> row) const override {
    using M = Math<Isa>;
    for (size_t i = 0; i < row.size(); i += Isa::kLanes)
      M::Store(M::Gelu(M::Load(&row[i])), &row[i]);
  }

  void Multiply(const Product& product, const CpuBuffer& out) const override {
    Products<Isa, Format>::Multiply(product, out);
  }
  void MultiplyAdd(const Product& product, float scale, const CpuBuffer& out) const override {
    Products<Isa, Format>::MultiplyAdd(product, scale, out);
  }
  void MultiplyGated(const Product& product, const CpuOperand& out, float* scratch) const override {
    Products<Isa, Format>::MultiplyGated(product, out, scratch);
  }

  void WriteKv(const HeadWork& work, const CpuBuffer& in, float* scratch) const override {
    Heads<Isa>::template WriteKv<kShort>(work, in, scratch);
  }
  void Attend(const HeadWork& work, const CpuBuffer& queries, const CpuBuffer& out,
              float* scratch) const override {
    Attention<Isa, kShort>(work, scratch).Run(queries, out);
  }
  void SumAttention(const HeadWork& work, const CpuBuffer& queries, std::span<uint64_t> sums,
                    float* scratch) const override {
    Attention<Isa, kShort>(work, scratch).Sum(queries, sums);
  }

  double SpinProducts() const override { return Spin<Format>(); }
  double SpinAttention() const override { return Spin<WordFormat<Isa, kShort>>(); }

  double SpinReads(std::span<const std::byte> memory) const override {
    for (size_t at = 0; at < memory.size(); at += 64) {
      __builtin_prefetch(memory.data() + at + Isa::PrefetchLead(1));
      auto line = L::Load(reinterpret_cast<const float*>(memory.data() + at));
      Isa::Keep(line);
    }
    return static_cast<double>(memory.size());
  }

 private:
  // A format's multiply-add instructions alone, on registers.
  template <class Spun>
  static double Spin() {
    constexpr int kRounds = 20000;
    constexpr int kChains = 12;
    typename Spun::Sums sums[kChains] = {};
    typename Spun::Weights factor{};
    for (int round = 0; round < kRounds; ++round) {
      SPANWISE_UNROLL
      for (auto& sum : sums) {
        Isa::Keep(factor);
        sum = Spun::Dot(sum, factor, factor);
        Isa::Keep(sum);
      }
    }
    return 2.0 * kRounds * kChains * Isa::kLanes * Spun::kDepth;
  }
};

template <class Isa>
using Int8Kernels = VectorKernels<Isa, typename Isa::Int8>;
template <class Isa>
using F32Kernels = VectorKernels<Isa, F32Format<Isa>>;

}  // namespace spanwise::cpu
