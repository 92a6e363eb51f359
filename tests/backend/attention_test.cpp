#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/attention_plan.h"
#include "backend/plain.h"

namespace spanwise {
namespace {

constexpr int kPages = 700;

// Random queries, keys and values of one context. A token's key is made `shifts[token]` earlier
// than where the later tokens see it.
struct Case {
  AttentionShape shape;
  Tensor queries;
  Tensor key_values;
  Tensor gains;
  std::vector<int> shifts;
};

Row HeadOf(const Row& row, int head, int width) {
  return {row.begin() + head * width, row.begin() + (head + 1) * width};
}

Tensor Pick(const Tensor& tensor, const std::vector<int>& rows) {
  Tensor picked = {int(rows.size()), tensor.columns};
  for (const int row : rows) std::ranges::copy(tensor.At(row), std::back_inserter(picked.values));
  return picked;
}

Row PlainRotate(Row head, int position, const std::vector<float>& frequencies) {
  for (size_t i = 0, half = frequencies.size(); i < half; ++i) {
    const double angle = double{frequencies[i]} * position;
    std::tie(head[i], head[half + i]) =
        std::pair(head[i] * std::cos(angle) - head[half + i] * std::sin(angle),
                  head[half + i] * std::cos(angle) + head[i] * std::sin(angle));
  }
  return head;
}

// Each key is rotated to where it stands, as if it had never been anywhere else.
Row PlainWeights(const Case& test, int row, int head) {
  const AttentionShape& shape = test.shape;
  const auto placed = [&](const Tensor& tensor, int token, int index) {
    const Row normed = PlainNorm(HeadOf(tensor.At(token), index, shape.head_width), test.gains);
    return PlainRotate(normed, token, shape.rope_frequencies);
  };
  const Row query = placed(test.queries, row, head);
  Row weights(row + 1);
  for (int token = 0; token <= row; ++token) {
    const Row key = placed(test.key_values, token, head / (shape.heads / shape.kv_heads));
    weights[token] = std::exp(shape.scale * Dot(query, key));
  }
  const double total = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight /= total;
  return weights;
}

Row PlainAttention(const Case& test, int row) {
  const AttentionShape& shape = test.shape;
  Row out(shape.heads * shape.head_width);
  for (int head = 0; head < shape.heads; ++head) {
    const int value_head = shape.kv_heads + head / (shape.heads / shape.kv_heads);
    for (int token = 0; const double weight : PlainWeights(test, row, head)) {
      const Row value = HeadOf(test.key_values.At(token++), value_head, shape.head_width);
      for (int i = 0; i < shape.head_width; ++i)
        out[head * shape.head_width + i] += weight * value[i];
    }
  }
  return out;
}

class Attention : public OnEveryPath {
 protected:
  // KV of 16 bits errs by 2^-12, which the scores multiply by up to 10. On a GPU so do the queries.
  static double Tolerance() { return exact() ? 5e-5 : GetParam().on_gpu() ? 6e-3 : 3e-3; }

  Case NewCase(int tokens, int heads, int kv_heads, int width) {
    // Sharp enough that later blocks overtake the first one's highest score.
    AttentionShape shape = {2, heads, kv_heads, width, 2.5F / std::sqrt(float(width))};
    for (int i = 0; i < width; i += 2) {
      shape.rope_frequencies.push_back(std::pow(1e4F, -float(i) / float(width)));
    }
    // Queries that 16 bits hold exactly, as a model's are given.
    Tensor queries = Normal(tokens, heads * width);
    for (float& x : queries.values)
      x = std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> 16 << 16);
    return {shape, queries, Normal(tokens, 2 * kv_heads * width), Normal(1, width, 1, 0.1F),
            std::vector<int>(tokens)};
  }

  // A page for each token, in runs of up to `longest` that lie anywhere.
  std::vector<int> Scatter(int longest) {
    std::vector<std::vector<int>> runs;
    for (int page = 0; page < kPages; page += int(runs.back().size())) {
      runs.emplace_back(std::min(Between(1, longest), kPages - page));
      std::iota(runs.back().begin(), runs.back().end(), page);
    }
    std::ranges::shuffle(runs, random_);
    std::vector<int> pages;
    for (const auto& run : runs) pages.insert(pages.end(), run.begin(), run.end());
    return pages;
  }

  // Stores the KV of the tokens before `first`, then takes the rest through in one step, cut into
  // chunks of up to `longest` rows. Returns their outputs, and leaves in `sums_` what they attend
  // to.
  std::vector<std::vector<float>> Run(const Case& test, int first, int longest, int threads = 0) {
    const auto backend = Open(threads > 0 ? threads : Between(1, 3));
    const auto kv = backend->NewKvStore(test.shape, kPages);
    const auto norm = backend->LoadNorm(test.gains.View(), kEpsilon);
    const std::vector<int> pages = Scatter(longest);
    std::vector<Extent> context;
    for (int token = 0; token < first; ++token) {
      const Chunk alone = {{{pages[token], 1}}, 1, token - test.shifts[token]};
      backend->WriteKv({*backend->PlanAttention({&alone, 1}, *kv), *kv, 1},
                       *Upload(*backend, test.key_values, token, 1), norm.get());
      context.push_back({pages[token], 1, test.shifts[token]});
    }

    const int rows = test.queries.rows - first;
    std::vector<Chunk> chunks;
    for (int token = first; token < first + rows; token += chunks.back().rows) {
      const int count = std::min(Between(1, longest), first + rows - token);
      for (int i = 0; i < count; ++i) context.push_back({pages[token + i], 1});
      chunks.push_back({.context = context, .rows = count, .position = token, .surveyed = first});
    }
    const auto plan = backend->PlanAttention(chunks, *kv);
    const auto out = backend->NewBuffer(rows, test.queries.columns, Bits::k32);
    backend->WriteKv({*plan, *kv, 1}, *Upload(*backend, test.key_values, first, rows), norm.get());
    const auto queries = Upload(*backend, test.queries, first, rows, Bits::k16);
    backend->Attend({*plan, *kv, 1}, *queries, norm.get(), *out);
    backend->SumAttention({*plan, *kv, 1}, *queries, norm.get());
    sums_.assign(first, 0);
    for (const auto& sums : backend->EndStep()().attention)
      std::ranges::transform(sums, sums_, sums_.begin(), std::plus());
    std::vector<std::vector<float>> result(rows);
    for (int row = 0; row < rows; ++row) result[row] = backend->ReadRow(*out, row);
    return result;
  }

  void ExpectPlain(const Case& test, int first, int longest = 90) {
    const auto result = Run(test, first, longest);
    for (int row = first; row < test.queries.rows; row += Between(1, 20)) {
      ASSERT_LT(RelativeError(result[row - first], PlainAttention(test, row)), Tolerance())
          << "row " << row << ", width " << test.shape.head_width;
    }
  }

  std::vector<uint64_t> sums_;
};

TEST_P(Attention, SumsTheSquaresOfItsWeightsTheSameInAnyChunks) {
  Case test = NewCase(170, 4, 2, 24);
  for (int token = 10; token < 100; ++token) test.shifts[token] = token / 5 % 3 * 4;
  Row expected(130);
  for (int query = 130 * 4; query < 170 * 4; ++query) {
    const Row weights = PlainWeights(test, query / 4, query % 4);
    for (int token = 0; token < 130; ++token)
      expected[token] += weights[token] * weights[token] * kWeightUnits;
  }
  Run(test, 130, 1000);
  const std::vector<uint64_t> whole = sums_;
  EXPECT_LT(RelativeError(std::vector<float>(whole.begin(), whole.end()), expected), 3e-3);
  Run(test, 130, 3);
  EXPECT_LE(RelativeError({sums_.begin(), sums_.end()}, {whole.begin(), whole.end()}),
            GetParam().on_gpu() ? 1e-4 : 0);
}

TEST_P(Attention, AgreesWithThePlainOneOverScatteredPages) {
  for (const auto [heads, kv_heads, width] :
       {std::array{4, 2, 16}, {3, 1, 24}, {2, 2, 64}, {7, 1, 128}, {2, 1, 80}, {1, 1, 2}}) {
    ExpectPlain(NewCase(Between(70, 260), heads, kv_heads, width), Between(0, 60));
  }
}

// Whole numbers are at their largest where all keys are the query and all values are alike.
TEST_P(Attention, KeepsItsRangeWithEqualTokensAndValuesOfAnySize) {
  Case test = NewCase(200, 1, 1, 128);
  std::ranges::fill(test.shape.rope_frequencies, 0);
  std::ranges::fill(test.queries.values, 1);
  std::ranges::fill(test.key_values.values, 1);
  ExpectPlain(test, 0);
  test = NewCase(200, 1, 1, 64);
  for (size_t i = 0; i < test.key_values.values.size(); ++i) {
    const size_t token = i / 128;
    if (i % 128 >= 64)
      test.key_values.values[i] *= std::array{1e-3F, 300.0F, 0.0F, 1.0F}[token % 4];
  }
  ExpectPlain(test, 0);
}

TEST_P(Attention, AValueThatIsNotFiniteShows) {
  Case test = NewCase(80, 1, 1, 64);
  test.key_values.values[128 * 5 + 70] = std::nanf("");
  const std::vector<float> last = Run(test, 0, 90).back();
  EXPECT_TRUE(std::ranges::any_of(last, [](float x) { return std::isnan(x); }));
}

TEST_P(Attention, AShiftedSpanReadsAsIfItHadBeenMadeThere) {
  for (const int width : {32, 64}) {
    Case test = NewCase(230, 4, 2, width);
    for (const auto [begin, end, shift] : {std::array{10, 30, 7}, {30, 33, -50}, {40, 170, 39}}) {
      std::fill(test.shifts.begin() + begin, test.shifts.begin() + end, shift);
    }
    ExpectPlain(test, 180);
  }
}

// Enough rows read a context of short runs that a GPU first copies it to neighbouring pages.
TEST_P(Attention, ManyRowsReadAScatteredContextWithShifts) {
  Case test = NewCase(330, 8, 1, 64);
  std::fill(test.shifts.begin() + 20, test.shifts.begin() + 90, 11);
  ExpectPlain(test, 150, 5);
}

// Beside the first scores, that of the loud key has a weight too large for f16, or even f32.
TEST_P(Attention, ALateScoreMayDwarfAllBefore) {
  for (const float loudness : {1.0F, 12.0F}) {
    Case test = NewCase(500, 2, 1, 64);
    std::ranges::fill(test.shape.rope_frequencies, 0);
    std::ranges::fill(test.gains.values, std::sqrt(loudness));
    for (int row = 0; row < 500; ++row) {
      std::fill_n(test.queries.values.begin() + row * 128, 128, 1);
      if (row % 100 == 50 && row > 200)
        std::fill_n(test.key_values.values.begin() + row * 128, 64, 1);
    }
    const auto result = Run(test, 0, 1000);
    for (int row = 250; row < 500; row += 7)
      ASSERT_LT(RelativeError(result[row], PlainAttention(test, row)), Tolerance()) << row;
  }
}

TEST_P(Attention, ARowIsTheSameToTheBitHoweverPagesAndChunksBreak) {
  if (GetParam().on_gpu()) GTEST_SKIP() << "A GPU does not promise it.";
  const Case test = NewCase(300, 6, 2, 64);
  const auto whole = Run(test, 0, 1000);
  for (const int longest : {1, 2, 7, 17, 64, 100}) {
    for (const int first : {0, Between(1, 298), 299}) {
      const auto part = Run(test, first, longest);
      ASSERT_TRUE(std::equal(part.begin(), part.end(), whole.begin() + first))
          << "from " << first << " in pieces of " << longest;
    }
  }
}

// Some heads go whole to a thread, and the others are cut by rows.
TEST_P(Attention, ARowIsTheSameToTheBitWithAnyThreads) {
  if (GetParam().on_gpu()) GTEST_SKIP() << "A GPU has none of ours.";
  const Case test = NewCase(200, 15, 5, 16);
  for (const int first : {20, 110, 181}) {
    const auto alone = Run(test, first, 1000, 1);
    for (const int threads : {2, 3, 8, 32})
      ASSERT_EQ(Run(test, first, 1000, threads), alone) << first << ", " << threads << " threads";
  }
}

TEST(AttentionPlan, AChunkThatSharesLittleOfItsContextStartsABand) {
  cpu::CpuKvStore kv;
  kv.shape = {1, 1, 1, 2, 1, {1}};
  const Chunk history = {{{0, 100}}, 20, 80};
  const Chunk sibling = {{{0, 80}, {200, 10}}, 10, 80};
  const Chunk question = {{{0, 100}, {300, 1000}}, 10, 1090};
  EXPECT_EQ(cpu::PlanAttention(std::array{history, sibling}, kv)->bands.size(), 1);
  EXPECT_EQ(cpu::PlanAttention(std::array{history, question}, kv)->bands.size(), 2);
}

// Each chunk goes on from a part of an earlier one, whose last rows may be in the same step.
TEST_P(Attention, ATreeOfChunksAgreesWithEachAlone) {
  for (const auto [trunk, branches, longest, width] : {std::array{300, 25, 1, 32},
                                                       {150, 9, 20, 32},
                                                       {20, 4, 70, 32},
                                                       {520, 25, 1, 64},
                                                       {150, 9, 20, 128}}) {
    const Case pool = NewCase(kPages, 4, 2, width);
    const std::vector<int> pages = Scatter(30);
    // The tokens of the pool that each chunk's context has.
    std::vector<std::vector<int>> paths;
    std::vector<Chunk> chunks;
    int rows = 0;
    for (int branch = 0; branch <= branches; ++branch) {
      std::vector<int> path = branch == 0 ? std::vector<int>() : paths[Between(0, branch - 1)];
      if (branch > 0) path.resize(path.size() - Between(0, std::min(trunk / 8, int(path.size()))));
      Chunk chunk = {.rows = branch == 0 ? trunk : Between(1, longest),
                     .position = int(path.size())};
      for (int i = 0; i < chunk.rows; ++i) path.push_back(rows++);
      for (const int token : path) chunk.context.push_back({pages[token], 1});
      paths.push_back(path);
      chunks.push_back(chunk);
    }
    const auto backend = Open(2);
    const auto kv = backend->NewKvStore(pool.shape, kPages);
    const auto norm = backend->LoadNorm(pool.gains.View(), kEpsilon);
    const auto out = backend->NewBuffer(rows, pool.queries.columns, Bits::k32);
    backend->WriteKv({*backend->PlanAttention(chunks, *kv), *kv, 0},
                     *Upload(*backend, pool.key_values, 0, rows), norm.get());
    // With the trunk's rows, and as a later step without them.
    for (const int skipped : {0, 1}) {
      const int first = skipped * trunk;
      backend->Attend({*backend->PlanAttention(std::span(chunks).subspan(skipped), *kv), *kv, 0},
                      *Upload(*backend, pool.queries, first, rows - first, Bits::k16), norm.get(),
                      *out);
      for (size_t i = skipped; i < paths.size(); ++i) {
        const Case alone = {pool.shape, Pick(pool.queries, paths[i]),
                            Pick(pool.key_values, paths[i]), pool.gains};
        for (const int token : {chunks[i].position, int(paths[i].size()) - 1}) {
          ASSERT_LT(RelativeError(backend->ReadRow(*out, paths[i][token] - first),
                                  PlainAttention(alone, token)),
                    Tolerance())
              << "chunk " << i << " under " << trunk;
        }
      }
    }
  }
}

// The few rows of the second chunk make a GPU split their context and merge the parts.
TEST_P(Attention, GoesStraightIntoAnOperand) {
  for (const int width : {24, 64, 128}) {
    const Case test = NewCase(600, 4, 2, width);
    const Tensor weights = Normal(50, test.queries.columns);
    const auto backend = Open(1);
    const auto kv = backend->NewKvStore(test.shape, kPages);
    const auto matrix = backend->LoadMatrix(std::array{weights.View()}, {});
    const std::vector<Chunk> all = {{{{0, 600}}, 600}};
    backend->WriteKv({*backend->PlanAttention(all, *kv), *kv, 0},
                     *Upload(*backend, test.key_values, 0, 600), nullptr);
    const std::vector<Chunk> chunks = {{{{1, 70}}, 70}, {{{0, 600}}, 3, 597}};
    const auto plan = backend->PlanAttention(chunks, *kv);
    const auto queries = Upload(*backend, test.queries, 0, 73, Bits::k16);
    const auto attended = backend->NewBuffer(73, test.queries.columns, Bits::k32);
    const auto operand = backend->NewOperand(73, test.queries.columns);
    const auto out = backend->NewBuffer(73, weights.rows, Bits::k32);
    backend->AttendAndPrepare({*plan, *kv, 0}, *queries, nullptr, *attended, *operand);
    backend->Multiply(*operand, *matrix, *out);
    backend->Attend({*plan, *kv, 0}, *queries, nullptr, *attended);
    for (int row = 0; row < 73; ++row) {
      const std::vector<float> heads = backend->ReadRow(*attended, row);
      ASSERT_LT(RelativeError(backend->ReadRow(*out, row),
                              PlainProduct({heads.begin(), heads.end()}, weights)),
                GetParam().precision == "fp8" ? 0.06 : 0.02)
          << "row " << row << ", width " << width;
    }
  }
}

TEST_P(Attention, KvGoesToTheHostAndBackIntoOtherPages) {
  const Case test = NewCase(40, 4, 2, 24);
  const auto backend = Open(1);
  const auto kv = backend->NewKvStore(test.shape, kPages);
  const auto queries = Upload(*backend, test.queries, 0, 40);
  const auto out = backend->NewBuffer(40, test.queries.columns, Bits::k16);
  const std::vector<Chunk> from = {{{{5, 30}, {300, 10}}, 40}};
  const std::vector<Chunk> to = {{{{600, 7}, {100, 33}}, 40}};
  for (const int layer : {0, 1}) {
    backend->WriteKv({*backend->PlanAttention(from, *kv), *kv, layer},
                     *Upload(*backend, Normal(40, test.key_values.columns), 0, 40), nullptr);
  }
  backend->EndStep();
  std::vector<std::byte> bytes(40 * backend->BytesPerPage(test.shape));
  backend->ExportKv(*kv, from[0].context, bytes);
  backend->ImportKv(bytes, to[0].context, *kv);
  const auto attend = [&](const std::vector<Chunk>& chunks, int layer) {
    backend->Attend({*backend->PlanAttention(chunks, *kv), *kv, layer}, *queries, nullptr, *out);
    return backend->ReadRow(*out, 39);
  };
  EXPECT_EQ(attend(to, 0), attend(from, 0));
  EXPECT_EQ(attend(to, 1), attend(from, 1));
  EXPECT_NE(attend(to, 0), attend(to, 1));
}

INSTANTIATE_TEST_SUITE_P(, Attention, OnEveryPath::Paths(), OnEveryPath::Name);

}  // namespace
}  // namespace spanwise
