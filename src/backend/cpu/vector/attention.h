// Attention of a band of rows over extents, for the queries that share one KV head.
//
// The context is taken in blocks of kBlock tokens, counted from its start wherever extents break.
// A block is copied out of its pages once, and every query that sees it then goes through it as a
// small matrix product. A query's sums run in the context's order and involve no other query.
//
// With kShort, both products are of 16-bit whole numbers, twice as many in each instruction. A
// block's weights take in their values' units, and are then rounded in a unit of their own.
#pragma once

#include "backend/cpu/vector/kv_block.h"

namespace spanwise::cpu {

// How words are multiplied, as a format of formats.h would say it.
template <class Isa, bool kShort>
struct WordFormat {
  using Sums = std::conditional_t<kShort, typename Isa::Ints, typename Isa::Floats>;
  using Weights = Sums;
  static constexpr int kDepth = kShort ? 2 : 1;

  static Sums Broadcast(const float* word) {
    int32_t bits;
    std::memcpy(&bits, word, sizeof bits);
    return Sums(typename Isa::Ints{} + bits);
  }
  static Sums Dot(Sums sums, Sums a, Sums b) {
    if constexpr (kShort) {
      return Isa::DotPairs(sums, a, b);
    } else {
      return Isa::Fma(a, b, sums);
    }
  }
};

template <class Isa, bool kShort>
class Attention {
  using Format = WordFormat<Isa, kShort>;
  using M = Math<Isa>;
  using Floats = typename Isa::Floats;
  using Block = KvBlock<Isa, kShort>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kVectors = Isa::kTileVectors;
  static constexpr int kColumns = kLanes * kVectors;
  static constexpr int kParts = kBlock / kLanes;
  // How far, in powers of two, a score may exceed a query's reference before its sums are rescaled.
  static constexpr float kHeadroom = 8;
  static constexpr float kNever = -std::numeric_limits<float>::infinity();

  struct alignas(64) Query {
    Floats total;     // Of the weights so far, lane by lane.
    float reference;  // Weights are 2^(score - reference).
    float unit;       // Of its elements, in 16 bits.
    int shift;        // For which it is rotated now.
    int position;
    int visible;
  };
  static_assert(sizeof(Query) <= 32 * sizeof(float));

 public:
  Attention(const HeadWork& work, float* scratch)
      : work_(work),
        head_width_(work.kv.shape.head_width),
        stride_(RoundUp(head_width_, kPadding)),
        group_(work.kv.shape.heads / work.kv.shape.kv_heads),
        count_((work.rows.end - work.rows.begin) * group_),
        block_(work, stride_, scratch),
        unrotated_(block_.end()),
        rotated_(unrotated_ + count_ * stride_),
        outputs_(rotated_ + count_ * stride_),
        queries_(reinterpret_cast<Query*>(outputs_ + count_ * stride_)) {}

  void Run(const CpuBuffer& in, const CpuBuffer& out) {
    const int longest = TakeQueries(in);
    std::memset(outputs_, 0, count_ * stride_ * sizeof(float));

    for (start_ = 0; start_ < longest; start_ += kBlock) VisitBlock();

    for (int i = 0; i < count_; ++i) {
      Rescale(i, 1 / M::SumOfLanes(queries_[i].total));
      std::memcpy(HeadOf(out, i), outputs_ + i * stride_, head_width_ * sizeof(float));
    }
  }

  // The rows must be of one chunk.
  void Sum(const CpuBuffer& in, std::span<uint64_t> sums) {
    const size_t length = RoundUp(TakeQueries(in), kBlock);
    std::vector<float> scores(count_ * length);
    for (start_ = 0; size_t(start_) < length; start_ += kBlock) {
      block_.Gather(work_.plan.contexts[work_.plan.rows[work_.rows.begin].chunk], start_, count_);
      for (int first = 0; first < count_; first += kTileRows) {
        WithRows(std::min(kTileRows, count_ - first), [&](auto rows) {
          alignas(64) float tile[rows()][kBlock];
          ScoreTile<rows()>(first, tile);
          for (int row = 0; row < rows(); ++row) {
            std::memcpy(&scores[(first + row) * length + start_], tile[row], sizeof tile[row]);
          }
        });
      }
    }
    for (int i = 0; i < count_; ++i) AddWeights(&scores[i * length], queries_[i].visible, sums);
  }

 private:
  // Returns the most tokens that one of them sees.
  int TakeQueries(const CpuBuffer& in) {
    int longest = 0;
    for (int i = 0; i < count_; ++i) {
      const CpuAttentionPlan::Row& row = work_.plan.rows[work_.rows.begin + i / group_];
      Heads<Isa>::Take(HeadOf(in, i), work_, work_.norm, work_.kv.shape.scale * kLog2E,
                       unrotated_ + i * stride_);
      const float unit =
          kShort ? Heads<Isa>::ToShortLength(unrotated_ + i * stride_, work_.kv.padded_width) : 1;
      queries_[i] = {Floats{},     kNever,     unit, std::numeric_limits<int>::min(),
                     row.position, row.visible};
      longest = std::max(longest, row.visible);
    }
    return longest;
  }

  static void AddWeights(float* scores, int visible, std::span<uint64_t> sums) {
    std::fill(scores + visible, scores + RoundUp(visible, kLanes), kNever);
    Floats highest = M::Splat(kNever);
    for (int i = 0; i < visible; i += kLanes) highest = M::Max(highest, M::Load(scores + i));
    const float reference = M::MaxOfLanes(highest);
    Floats total{};
    for (int i = 0; i < visible; i += kLanes) {
      const Floats weights = M::Exp2(M::Load(scores + i) - reference);
      M::Store(weights, scores + i);
      total += weights;
    }
    const float units = kWeightUnits / M::SumOfLanes(total) / M::SumOfLanes(total);
    if (!std::isfinite(units)) return;
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] += static_cast<int32_t>(scores[i] * scores[i] * units);
  }

  float* HeadOf(const CpuBuffer& buffer, int query) const {
    return buffer.Row(work_.rows.begin + query / group_) +
           (work_.kv_head * group_ + query % group_) * head_width_;
  }

  // Takes each run of rows whose contexts have this block in common through it.
  void VisitBlock() {
    const auto& rows = work_.plan.rows;
    const auto continues = [&](int row) {
      return rows[row].chunk == rows[row - 1].chunk ||
             work_.plan.contexts[rows[row].chunk].shared >= start_ + kBlock;
    };
    for (int begin = work_.rows.begin, end = 0; begin < work_.rows.end; begin = end) {
      end = begin + 1;
      if (rows[begin].visible <= start_) continue;
      while (end < work_.rows.end && continues(end)) ++end;
      block_.Gather(work_.plan.contexts[rows[begin].chunk], start_, (end - begin) * group_);
      const int last = (end - work_.rows.begin) * group_;
      for (int first = (begin - work_.rows.begin) * group_; first < last; first += kTileRows) {
        WithRows(std::min(kTileRows, last - first), [&](auto count) { VisitTile<count()>(first); });
      }
    }
  }

  // Returns how many tokens of the block one of the queries sees.
  template <int kRows>
  int ScoreTile(int first, float (&scores)[kRows][kBlock]) {
    int seen = 0;
    for (int row = 0; row < kRows; ++row) {
      seen = std::max(seen, std::min(kBlock, queries_[first + row].visible - start_));
    }
    const auto segments = block_.segments();
    for (size_t i = 0; i < segments.size() && segments[i].begin < seen; ++i) {
      const int end = i + 1 < segments.size() ? std::min(segments[i + 1].begin, seen) : seen;
      Turn<kRows>(first, segments[i].shift);
      // A segment that begins inside a vector leaves the lanes before it as they are.
      const int kept = segments[i].begin % kLanes;
      const int begin = segments[i].begin - kept;
      Floats before[kRows];
      for (int row = 0; row < kRows && kept > 0; ++row) before[row] = M::Load(scores[row] + begin);
      Score<kRows>(first, begin, end, scores[0]);
      for (int row = 0; row < kRows && kept > 0; ++row) {
        float* at = scores[row] + begin;
        M::Store(M::LaneNumbers() < kept ? before[row] : M::Load(at), at);
      }
    }
    return seen;
  }

  template <int kRows>
  void VisitTile(int first) {
    alignas(64) float scores[kRows][kBlock];
    const int seen = ScoreTile<kRows>(first, scores);
    if (seen == 0) return;
    Floats highest[kRows];
    for (int row = 0; row < kRows; ++row) {
      block_.FetchAhead();
      highest[row] = Weigh(first + row, scores[row]);
    }
    float units[kRows];
    if constexpr (kShort) {
      Shorten<kRows>(highest, scores, units);
    } else {
      std::ranges::fill(units, 1);
    }
    const ptrdiff_t stride = stride_;
    for (int column = 0; column < head_width_; column += kColumns) {
      block_.FetchAhead();
      MultiplyTile<kRows, kVectors>(
          {scores[0], kBlock}, {block_.values() + column, stride}, Block::WordsFor(seen),
          [&units, stride, out = outputs_ + first * stride + column](int row, int at, Floats sums) {
            float* to = out + row * stride + at;
            M::Store(Isa::Fma(sums, M::Splat(units[row]), M::Load(to)), to);
          });
    }
  }

  // Attention depends only on the distance between positions, so moving a span by `shift` is the
  // same as moving the query back by it. The stored keys are never touched.
  template <int kRows>
  [[gnu::always_inline]] void Turn(int first, int shift) {
    for (int i = first; i < first + kRows; ++i) {
      Query& query = queries_[i];
      if (query.shift == shift || query.visible <= start_) continue;
      Heads<Isa>::Rotate(unrotated_ + i * stride_, work_.kv, query.position - shift,
                         rotated_ + i * stride_);
      if (kShort)
        Heads<Isa>::Shorten(rotated_ + i * stride_, work_.kv.padded_width, rotated_ + i * stride_);
      query.shift = shift;
    }
  }

  // Of the whole vectors of tokens from `begin` that reach `end`.
  template <int kRows, int kWide = kVectors>
  [[gnu::always_inline]] void Score(int first, int begin, int end, float* scores) {
    for (; end - begin > (kWide - 1) * kLanes; begin += kWide * kLanes) {
      block_.FetchAhead();
      MultiplyTile<kRows, kWide>({rotated_ + first * stride_, stride_},
                                 {block_.keys() + begin, Block::kKeyStride},
                                 head_width_ / Format::kDepth,
                                 [to = scores + begin, units = block_.units() + begin,
                                  queries = queries_ + first](int row, int at, Floats sums) {
                                   if (kShort) sums *= M::Load(units + at) * queries[row].unit;
                                   M::Store(sums, to + row * kBlock + at);
                                 });
    }
    if constexpr (kWide > 1) Score<kRows, kWide - 1>(first, begin, end, scores);
  }

  [[gnu::always_inline]] static void Hide(Floats (&parts)[kParts], int seen, float instead) {
    if (seen >= kBlock) return;
    SPANWISE_UNROLL
    for (int i = 0; i < kParts; ++i)
      parts[i] = M::LaneNumbers() < seen - i * kLanes ? parts[i] : M::Splat(instead);
  }

  [[gnu::always_inline]] static Floats HighestOf(const Floats (&parts)[kParts]) {
    Floats highest = parts[0];
    SPANWISE_UNROLL
    for (int i = 1; i < kParts; ++i) highest = M::Max(highest, parts[i]);
    return highest;
  }

  // Turns one query's scores into weights, which are exactly 0 for tokens that it does not see.
  // Returns the highest in each lane.
  [[gnu::always_inline]] Floats Weigh(int index, float* row) {
    Query& query = queries_[index];
    const int seen = query.visible - start_;
    Floats parts[kParts];
    SPANWISE_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] = M::Load(row + i * kLanes);
    Hide(parts, seen, kNever);
    if (Isa::AnyGreater(HighestOf(parts), M::Splat(query.reference + kHeadroom))) {
      const float reference = M::MaxOfLanes(HighestOf(parts));
      if (start_ > 0) Rescale(index, M::Exp2(M::Splat(query.reference - reference))[0]);
      query.reference = reference;
    }
    const float reference = query.reference;
    SPANWISE_UNROLL
    for (Floats& part : parts)
      part = kShort ? M::RoughExp2(part - reference) : M::Exp2(part - reference);
    if (kShort) Hide(parts, seen, 0);
    Floats total = query.total;
    SPANWISE_UNROLL
    for (const Floats& part : parts) total += part;
    query.total = total;
    if constexpr (kShort) {
      const float* units = block_.units() + Block::kKeyStride;
      SPANWISE_UNROLL
      for (int i = 0; i < kParts; ++i) parts[i] *= M::Load(units + i * kLanes);
      Hide(parts, seen, 0);
    }
    SPANWISE_UNROLL
    for (int i = 0; i < kParts; ++i) M::Store(parts[i], row + i * kLanes);
    return HighestOf(parts);
  }

  // Rounds each row's weights to 16 bits, in a unit of its own. Finding a unit is a long chain of
  // instructions that each wait for the last, so the rows go through it side by side.
  template <int kRows>
  [[gnu::always_inline]] static void Shorten(const Floats (&highest)[kRows],
                                             float (&rows)[kRows][kBlock], float (&units)[kRows]) {
    float factors[kRows];
    SPANWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float largest = M::MaxOfLanes(M::Max(M::Splat(1e-30F), highest[row]));
      factors[row] = kLargestWeight / largest;
      units[row] = largest * (1 / kLargestWeight);
    }
    SPANWISE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto rounded = [&](int at) {
        return M::RoundProduct(M::Load(rows[row] + at), M::Splat(factors[row]));
      };
      SPANWISE_UNROLL
      for (int at = 0; at < kBlock; at += 2 * kLanes)
        M::Store(Floats((rounded(at) & 0xFFFF) | rounded(at + kLanes) << 16), rows[row] + at / 2);
    }
  }

  void Rescale(int index, float factor) {
    queries_[index].total *= factor;
    float* output = outputs_ + index * stride_;
    for (int i = 0; i < head_width_; i += kLanes)
      M::Store(M::Load(output + i) * factor, output + i);
  }

  struct Rows {
    float* data;
    ptrdiff_t stride;
  };

  // Calls finish(row, column, sums) for each vector of a [kRows, depth] × b [depth, kWide ×
  // kLanes].
  template <int kRows, int kWide, class Finish>
  [[gnu::noinline]] static void MultiplyTile(Rows a, Rows b, int depth, Finish finish) {
    using Sums = typename Format::Sums;
    Sums sums[kRows][kWide];
    SPANWISE_UNROLL
    for (int i = 0; i < kRows * kWide; ++i) sums[i / kWide][i % kWide] = Sums{};
    const float* end = a.data + depth;
    do {
      Sums columns[kWide];
      SPANWISE_UNROLL
      for (int i = 0; i < kWide; ++i) columns[i] = Sums(M::Load(b.data + i * kLanes));
      SPANWISE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Sums factor = Format::Broadcast(a.data + row * a.stride);
        SPANWISE_UNROLL
        for (int i = 0; i < kWide; ++i)
          sums[row][i] = Format::Dot(sums[row][i], factor, columns[i]);
      }
      b.data += b.stride;
    } while (++a.data < end);
    SPANWISE_UNROLL
    for (int i = 0; i < kRows * kWide; ++i) {
      finish(i / kWide, i % kWide * kLanes,
             __builtin_convertvector(sums[i / kWide][i % kWide], Floats));
    }
  }

  const HeadWork& work_;
  const int head_width_;
  const int stride_;
  const int group_;  // Queries for each row.
  const int count_;  // Queries in all.
  Block block_;
  float* const unrotated_;  // [count, stride], like the next two.
  float* const rotated_;
  float* const outputs_;
  Query* const queries_;
  int start_ = 0;  // Of the block, in the context.
};

}  // namespace spanwise::cpu
