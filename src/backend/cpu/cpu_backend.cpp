// Cuts each operation into tasks for the thread pool. How it is cut never changes a result.
#include "backend/cpu/cpu_backend.h"

#include <cassert>
#include <utility>

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/kv_copy.h"
#include "backend/cpu/peaks.h"
#include "backend/cpu/readout.h"
#include "backend/row_count.h"
#include "base/arena.h"
#include "base/stopwatch.h"
#include "base/thread_pool.h"

namespace spanwise::cpu {
namespace {

// Logits of the whole vocabulary are computed for this many rows at a time.
constexpr size_t kLogitRows = 32;

void SelectRows(const CpuBuffer& in, std::span<const int> rows, CpuBuffer& out) {
  WithRowCount(out, rows.size());
  for (int i = 0; i < out.rows; ++i)
    std::memmove(out.Row(i), in.Row(rows[i]), out.width * sizeof(float));
}

class CpuBackend final : public EncoderBackend {
 public:
  CpuBackend(const std::string& path, std::unique_ptr<Kernels> kernels, int threads)
      : name_("cpu/" + path),
        kernels_(std::move(kernels)),
        sizes_(kernels_->sizes()),
        pool_(threads),
        scratch_(threads) {
    NeedScratch(kMostProductRows * kGroup);
  }

  std::string name() const override { return name_; }

  bool RunsBehind() const override { return false; }
  MemoryLimits Memory() const override { return UsableMemory(); }

  WeightSizes BytesPerWeight() const override {
    const double packed = sizes_.weight_bytes + static_cast<double>(sizes_.scale_bytes) / kGroup;
    return {.matrix = packed, .output = packed};
  }

  int64_t BytesPerPage(const AttentionShape& shape) const override {
    const KvWords words = WordsOf(shape);
    return int64_t{sizeof(float)} * shape.layers * shape.kv_heads * (words.key + words.value);
  }

  Peaks MeasurePeaks(double seconds) override {
    if (!matrices_.empty()) return cpu::MeasurePeaks(*kernels_, pool_, matrices_, seconds);
    Arena spare;
    std::vector<std::span<const std::byte>> blocks;
    while (blocks.size() < 64) {
      const std::span<std::byte> block = spare.Allocate(4 << 20);
      std::ranges::fill(block, std::byte{1});
      blocks.emplace_back(block);
    }
    return cpu::MeasurePeaks(*kernels_, pool_, blocks, seconds);
  }

  std::unique_ptr<Matrix> LoadMatrix(std::span<const TensorView> weights,
                                     std::span<const TensorView> biases) override {
    std::vector<WeightRow> rows;
    for (const TensorView& part : weights) {
      for (int row = 0; row < part.rows; ++row) rows.push_back({&part, row});
    }
    rows.resize(RoundUp(rows.size(), kPadding));
    std::unique_ptr<CpuMatrix> matrix = Pack(rows, weights.front().columns);
    if (!biases.empty()) matrix->bias = LoadVector(biases);
    return matrix;
  }

  std::unique_ptr<Matrix> LoadGated(const TensorView& gate, const TensorView& up) override {
    std::vector<WeightRow> rows(2 * RoundUp(gate.rows, kPadding));
    const int half = sizes_.panel_outputs / 2;
    for (int row = 0; row < gate.rows; ++row) {
      const int place = row / half * 2 * half + row % half;
      rows[place] = {&gate, row};
      rows[place + half] = {&up, row};
    }
    return Pack(rows, gate.columns);
  }

  std::unique_ptr<Table> LoadTable(const TensorView& rows) override {
    auto table = std::make_unique<CpuTable>();
    table->view = rows;
    return table;
  }

  std::unique_ptr<Norm> LoadNorm(const TensorView& gains, float epsilon) override {
    auto norm = std::make_unique<CpuNorm>();
    norm->gains = LoadVector({&gains, 1});
    norm->width = gains.columns;
    norm->epsilon = epsilon;
    return norm;
  }

  std::unique_ptr<Norm> LoadLayerNorm(const TensorView& gains, const TensorView& biases,
                                      float epsilon) override {
    std::unique_ptr<Norm> norm = LoadNorm(gains, epsilon);
    static_cast<CpuNorm&>(*norm).biases = LoadVector({&biases, 1});
    return norm;
  }

  std::unique_ptr<Output> LoadOutput(const Table& table, const Norm& norm, float scale) override {
    auto output = std::make_unique<CpuOutput>();
    const TensorView& rows = output->rows = Own(table).view;
    output->norm = Own(&norm);
    output->scale = scale;
    output->matrix = LoadMatrix({&rows, 1}, {});
    output->states = NewBuffer(kLogitRows, rows.columns, Bits::k32);
    output->normed = NewOperand(kLogitRows, rows.columns);
    output->logits = NewBuffer(kLogitRows, rows.rows, Bits::k32);
    return output;
  }

  std::unique_ptr<Buffer> NewBuffer(int most_rows, int width, Bits /*bits*/) override {
    auto buffer = std::make_unique<CpuBuffer>();
    buffer->most_rows = most_rows;
    buffer->width = width;
    // The extra line keeps a column's elements from falling into one set of the cache.
    buffer->stride = RoundUp(width, kPadding) + 16;
    buffer->data = arena_.New<float>(size_t(most_rows) * buffer->stride);
    return buffer;
  }

  std::unique_ptr<Operand> NewOperand(int most_rows, int width) override {
    auto operand = std::make_unique<CpuOperand>();
    operand->most_rows = most_rows;
    operand->depth = RoundUp(width, kPadding);
    operand->data = arena_.New<std::byte>(size_t(DivideUp(most_rows, kTileRows)) *
                                          DivideUp(width, kGroup) * sizes_.tile_bytes);
    return operand;
  }

  std::unique_ptr<KvStore> NewKvStore(const AttentionShape& shape, int pages) override {
    auto kv = std::make_unique<CpuKvStore>();
    kv->shape = shape;
    kv->padded_width = RoundUp(shape.head_width, kKeyTile);
    kv->words = WordsOf(shape);
    kv->data =
        arena_.New<float>(RoundUp(int64_t{pages}, kSlab) * BytesPerPage(shape) / sizeof(float));
    kv->is_populated.resize(DivideUp(pages, kSlab));
    NeedScratch(
        AttentionScratch(MostBandRows(shape) * shape.heads / shape.kv_heads, shape.head_width));
    return kv;
  }

  void BeginStep() override {
    result_ = {};
    step_watch_ = {};
  }

  StepFuture EndStep() override {
    result_.seconds = step_watch_.Seconds();
    return [result = std::exchange(result_, {})]() mutable { return std::move(result); };
  }

  void Embed(const Table& table, std::span<const Token> tokens, float scale, Buffer& out) override {
    const CpuBuffer& to = WithRowCount(Own(out), tokens.size());
    ForRows(to.rows, [&](Range rows) {
      for (int row = rows.begin; row < rows.end; ++row) {
        kernels_->Widen(Own(table).view, tokens[row], to.Row(row));
        for (float& element : std::span(to.Row(row), to.width)) element *= scale;
      }
    });
  }

  void AddRows(const Table& table, std::span<const Token> rows, Buffer& out) override {
    std::vector<float> added(Own(out).width);
    for (int row = 0; row < Own(out).rows; ++row) {
      kernels_->Widen(Own(table).view, rows[row], added.data());
      std::transform(added.begin(), added.end(), Own(out).Row(row), Own(out).Row(row), std::plus());
    }
  }

  void KeepRows(std::span<const int> rows, Buffer& buffer) override {
    SelectRows(Own(buffer), rows, Own(buffer));
  }

  void Prepare(const Buffer& in, const Norm* norm, Operand& out) override {
    const CpuOperand& to = WithRowCount(Own(out), Own(in).rows);
    ForRows(to.rows, [&](Range rows) { kernels_->Prepare(Own(in), rows, Own(norm), to); });
  }

  void ApplyLayerNorm(const Norm& norm, Buffer& rows) override {
    ForEachRow(Own(rows), [&](float* row) { kernels_->ApplyLayerNorm(*Own(&norm), row); });
  }

  void ApplyGelu(Buffer& rows) override {
    ForEachRow(Own(rows), [&](float* row) { kernels_->ApplyGelu({row, size_t(Own(rows).width)}); });
  }

  void Multiply(const Operand& in, const Matrix& matrix, Buffer& out) override {
    const CpuBuffer& to = WithRowCount(Own(out), Own(in).rows);
    ForProducts(Own(in), Own(matrix), kPadding,
                [&](const Product& part, float* /*scratch*/) { kernels_->Multiply(part, to); });
  }

  void MultiplyAdd(const Operand& in, const Matrix& matrix, float scale, Buffer& out,
                   const NextOperand& next) override {
    ForProducts(Own(in), Own(matrix), kPadding, [&](const Product& part, float* /*scratch*/) {
      kernels_->MultiplyAdd(part, scale, Own(out));
    });
    if (next.out != nullptr) Prepare(out, next.norm, *next.out);
  }

  void MultiplyGated(const Operand& in, const Matrix& gated, Operand& out) override {
    const CpuOperand& to = WithRowCount(Own(out), Own(in).rows);
    ForProducts(Own(in), Own(gated), 2 * kGroup, [&](const Product& part, float* scratch) {
      kernels_->MultiplyGated(part, to, scratch);
    });
  }

  std::unique_ptr<AttentionPlan> PlanAttention(std::span<const Chunk> chunks,
                                               KvStore& kv) override {
    std::unique_ptr<CpuAttentionPlan> plan = cpu::PlanAttention(chunks, Own(kv));
    for (const CpuAttentionPlan::Row& row : plan->rows) PopulateSlab(Own(kv), row.page);
    return plan;
  }

  void WriteKv(const AttentionLayer& at, const Buffer& in, const Norm* norm) override {
    const CpuKvStore& kv = Own(at.kv);
    const int rows = Own(in).rows;
    const int parts = DivideUp(rows, kBlock);
    pool_.Run(kv.shape.kv_heads * parts, [&](int task, int thread) {
      kernels_->WriteKv(
          {Own(at.plan), kv, at.layer, task / parts, Part(task % parts, kBlock, rows), Own(norm)},
          Own(in), scratch_[thread]);
    });
  }

  void Attend(const AttentionLayer& at, const Buffer& queries, const Norm* norm,
              Buffer& out) override {
    const CpuAttentionPlan& plan = Own(at.plan);
    const CpuKvStore& kv = Own(at.kv);
    const CpuBuffer& to = WithRowCount(Own(out), plan.rows.size());
    const int bands = static_cast<int>(plan.bands.size());
    assert(bands > 0);
    const auto attend = [&](int head, Range rows, int thread) {
      kernels_->Attend({plan, kv, at.layer, head, rows, Own(norm)}, Own(queries), to,
                       scratch_[thread]);
    };
    // With few tasks, the heads of an unfilled last round are cut by rows, so that no thread waits.
    const bool cuts = kv.shape.kv_heads * bands < 8 * pool_.size() && to.rows >= bands * kTileRows;
    const int odd = cuts ? kv.shape.kv_heads % pool_.size() : 0;
    const int whole = kv.shape.kv_heads - odd;
    pool_.Run(whole * bands, [&](int task, int thread) {
      attend(task / bands, plan.bands[task % bands], thread);
    });
    if (odd == 0) return;
    const int parts = std::max(pool_.size() / odd / DivideUp(bands, 2), 1);
    pool_.Run(odd * parts * bands, [&](int task, int thread) {
      const Range band = plan.bands[task % bands];
      const int rows = band.end - band.begin;
      const Range part = Part(task / bands % parts, DivideUp(rows, parts), rows);
      if (part.begin >= part.end) return;
      attend(whole + task / bands / parts, {band.begin + part.begin, band.begin + part.end},
             thread);
    });
  }

  void SumAttention(const AttentionLayer& at, const Buffer& queries, const Norm* norm) override {
    const auto& contexts = Own(at.plan).contexts;
    for (size_t chunk = 0, list = 0; chunk < contexts.size(); ++chunk) {
      if (contexts[chunk].surveyed == 0) continue;
      if (list == result_.attention.size())
        result_.attention.emplace_back(contexts[chunk].surveyed);
      SumChunk(at, queries, norm, static_cast<int>(chunk), result_.attention[list++]);
    }
  }

  void ReadOut(const Buffer& states, const Output& any,
               std::span<const Readout> readouts) override {
    const auto& output = static_cast<const CpuOutput&>(any);
    result_.readings.resize(readouts.size());
    const auto take = [&](size_t i, std::vector<float> logits) {
      result_.readings[i] = ReadingOf(std::move(logits), output.scale, readouts[i]);
    };
    std::vector<size_t> whole;
    for (size_t i = 0; i < readouts.size(); ++i) {
      const auto& [row, tokens, _] = readouts[i];
      if (tokens.empty()) {
        whole.push_back(i);
      } else {
        take(i, FewLogits(*kernels_, output, Own(states).Row(row), tokens));
      }
    }
    for (size_t first = 0; first < whole.size(); first += kLogitRows) {
      std::vector<int> rows(std::min(kLogitRows, whole.size() - first));
      for (size_t i = 0; i < rows.size(); ++i) rows[i] = readouts[whole[first + i]].row;
      SelectRows(Own(states), rows, Own(*output.states));
      Prepare(*output.states, output.norm, *output.normed);
      Multiply(*output.normed, *output.matrix, *output.logits);
      for (int i = 0; i < std::ssize(rows); ++i) take(whole[first + i], ReadRow(*output.logits, i));
    }
  }

  void ExportKv(const KvStore& kv, std::span<const Extent> pages,
                std::span<std::byte> bytes) override {
    CopyKv(static_cast<const CpuKvStore&>(kv), pages, bytes, pool_);
  }

  void ImportKv(std::span<const std::byte> bytes, std::span<const Extent> pages,
                KvStore& kv) override {
    CopyKv(Own(kv), pages, bytes, pool_);
  }

  std::vector<float> ReadRow(const Buffer& in, int row) override {
    return {Own(in).Row(row), Own(in).Row(row) + Own(in).width};
  }

 private:
  void SumChunk(const AttentionLayer& at, const Buffer& queries, const Norm* norm, int chunk,
                std::span<uint64_t> sums) {
    const CpuAttentionPlan& plan = Own(at.plan);
    const CpuKvStore& kv = Own(at.kv);
    constexpr auto kChunk = &CpuAttentionPlan::Row::chunk;
    const auto first =
        static_cast<int>(std::ranges::find(plan.rows, chunk, kChunk) - plan.rows.begin());
    const auto rows = static_cast<int>(std::ranges::count(plan.rows, chunk, kChunk));
    const int band = DivideUp(MostBandRows(kv.shape), 4);
    const int bands = DivideUp(rows, band);
    std::vector<std::vector<uint64_t>> parts(pool_.size(), std::vector<uint64_t>(sums.size()));
    pool_.Run(kv.shape.kv_heads * bands, [&](int task, int thread) {
      const Range part = Part(task % bands, band, rows);
      kernels_->SumAttention(
          {plan, kv, at.layer, task / bands, {first + part.begin, first + part.end}, Own(norm)},
          Own(queries), parts[thread], scratch_[thread]);
    });
    for (const auto& part : parts) std::ranges::transform(part, sums, sums.begin(), std::plus());
  }

  void PopulateSlab(CpuKvStore& kv, int page) {
    if (kv.is_populated[page / kSlab]) return;
    kv.is_populated[page / kSlab] = true;
    const std::span slab(kv.Slab(0, 0, page), kv.Slab(0, 0, page + kSlab));
    Populate(std::as_writable_bytes(slab), pool_);
  }

  KvWords WordsOf(const AttentionShape& shape) const {
    const int width = RoundUp(shape.head_width, kKeyTile);
    return sizes_.has_short_kv ? KvWords{width / 2 + 2, width / 2} : KvWords{width, width};
  }

  void NeedScratch(size_t floats) {
    if (floats <= scratch_floats_) return;
    for (float*& scratch : scratch_) scratch = arena_.New<float>(floats);
    scratch_floats_ = floats;
  }

  const float* LoadVector(std::span<const TensorView> parts) {
    int size = 0;
    for (const TensorView& part : parts) size += part.columns;
    auto* vector = arena_.New<float>(RoundUp(size, kPadding));
    for (float* to = vector; const TensorView& part : parts) {
      kernels_->Widen(part, 0, to);
      to += part.columns;
    }
    return vector;
  }

  std::unique_ptr<CpuMatrix> Pack(std::span<const WeightRow> rows, int inputs) {
    const size_t outputs = sizes_.panel_outputs;
    auto matrix = std::make_unique<CpuMatrix>();
    matrix->depth = RoundUp(inputs, kPadding);
    matrix->panels = static_cast<int>(rows.size() / outputs);
    matrix->panel_bytes = outputs * (matrix->depth * sizes_.weight_bytes +
                                     DivideUp(inputs, kGroup) * sizes_.scale_bytes);
    const std::span<std::byte> memory = arena_.Allocate(matrix->panels * matrix->panel_bytes);
    matrix->data = memory.data();
    matrices_.emplace_back(memory);
    NeedScratch(matrix->depth);
    pool_.Run(matrix->panels, [&](int panel, int thread) {
      kernels_->Pack(rows.subspan(panel * outputs, outputs), *matrix, panel, scratch_[thread]);
    });
    return matrix;
  }

  template <class Body>
  void ForRows(int rows, const Body& body) {
    pool_.Run(DivideUp(rows, kTileRows),
              [&](int task, int /*thread*/) { body(Part(task, kTileRows, rows)); });
  }

  template <class Body>
  void ForEachRow(const CpuBuffer& buffer, const Body& body) {
    ForRows(buffer.rows, [&](Range rows) {
      for (int row = rows.begin; row < rows.end; ++row) body(buffer.Row(row));
    });
  }

  // A task takes a strip of `outputs` outputs, and as many rows as still leave each thread several.
  template <class Body>
  void ForProducts(const CpuOperand& in, const CpuMatrix& matrix, int outputs, const Body& body) {
    assert(in.depth == matrix.depth);
    const int panels = outputs / sizes_.panel_outputs;
    const int strips = DivideUp(matrix.panels, panels);
    const int wanted =
        std::max(DivideUp(in.rows, kMostProductRows), DivideUp(4 * pool_.size(), strips));
    const int rows = RoundUp(std::max(DivideUp(in.rows, wanted), 4 * kTileRows), kTileRows);
    pool_.Run(strips * DivideUp(in.rows, rows), [&](int task, int thread) {
      body({in, matrix, Part(task / strips, rows, in.rows),
            Part(task % strips, panels, matrix.panels)},
           scratch_[thread]);
    });
  }

  const std::string name_;
  const std::unique_ptr<const Kernels> kernels_;
  const Kernels::Sizes sizes_;
  ThreadPool pool_;
  Arena arena_;
  std::vector<float*> scratch_;  // For each thread.
  size_t scratch_floats_ = 0;
  std::vector<std::span<const std::byte>> matrices_;
  StepResult result_;
  Stopwatch step_watch_;
};

}  // namespace

std::unique_ptr<EncoderBackend> NewCpuBackend(const std::string& path,
                                              std::unique_ptr<Kernels> kernels, int threads) {
  return std::make_unique<CpuBackend>(path, std::move(kernels), threads);
}

}  // namespace spanwise::cpu
