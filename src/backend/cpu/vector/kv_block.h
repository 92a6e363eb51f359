// One block of a context, for one KV head, copied out of its pages so that products can read it.
#pragma once

#include "backend/cpu/vector/heads.h"

namespace spanwise::cpu {

template <class Isa, bool kShort>
class KvBlock {
  using Bits = typename Isa::Bits;
  using M = Math<Isa>;
  using Floats = typename Isa::Floats;
  using Context = CpuAttentionPlan::Context;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kLineWords = 16;

 public:
  // Keys are copied a whole tile at a time, which may run past the block.
  static constexpr int kKeyStride = kBlock + kKeyTile;

  // The tokens of a block that have one shift.
  struct Segment {
    int begin;
    int shift;
  };

  // It takes `scratch` up to end(). `stride` is that of a row of values.
  KvBlock(const HeadWork& work, int stride, float* scratch)
      : work_(work), stride_(stride), keys_(scratch), values_(keys_ + stride * kKeyStride) {
    if (stride > work.kv.padded_width) std::memset(values_, 0, kBlock * stride * sizeof(float));
  }

  float* end() const { return values_ + kBlock * stride_; }

  // [words.key, kKeyStride]
  float* keys() const { return keys_; }
  // [words of weights, stride]
  float* values() const { return values_; }
  // With kShort: of the keys, and a row later of the values.
  const float* units() const { return keys_ + work_.kv.words.value * kKeyStride; }
  std::span<const Segment> segments() const { return {segments_, segment_count_}; }

  // How many words of weights the first `tokens` of a block take. In 16 bits a word has those of
  // two tokens that are a vector apart.
  static int WordsFor(int tokens) {
    return kShort ? tokens / (2 * kLanes) * kLanes + std::min(tokens % (2 * kLanes), kLanes)
                  : tokens;
  }

  // So many queries are to go through it.
  void Gather(const Context& context, int start, int queries) {
    const CpuKvStore& kv = work_.kv;
    const KvWords words = kv.words;
    LookAhead(context, start + kBlock);
    const float* values[kBlock];
    int tokens = 0;
    segment_count_ = 0;
    ForEachPiece(context, start, [&](int column, int page, int count, int shift) {
      if (column == 0 || segments_[segment_count_ - 1].shift != shift) {
        segments_[segment_count_++] = {column, shift};
      }
      const float* key = kv.Key(work_.layer, work_.kv_head, page);
      float* to = keys_ + column;
      for (int i = 0; i < words.key; ++i, key += kKeyTile, to += kKeyStride) {
        if (queries < kManyQueries) FetchAhead<1>();
        SPANWISE_UNROLL
        for (int lane = 0; lane < kKeyTile; lane += kLanes)
          M::Store(M::Load(key + lane), to + lane);
      }
      const float* value = kv.Value(work_.layer, work_.kv_head, page);
      for (int i = 0; i < count; ++i) values[tokens++] = value + i * words.value;
    });
    const int padded = kv.padded_width;
    const int stride = stride_;
    float* to = values_;
    for (int word = 0; word < WordsFor(tokens); ++word, to += stride) {
      if (queries < kManyQueries) FetchAhead<2>();
      const int token = kShort ? word + word / kLanes * kLanes : word;
      const float* low = values[token];
      const float* high = values[std::min(token + kLanes, tokens - 1)];
      for (int i = 0; i < padded; i += kLanes) {
        M::Store(kShort ? Floats(Bits(Isa::LoadBrains(low + i / 2)) >> 16 |
                                 Bits(Isa::LoadBrains(high + i / 2)))
                        : M::Load(low + i),
                 to + i);
      }
    }
  }

  // Asks for some lines of the next block. A few queries would spend most of their time
  // waiting for memory, and a core can wait for only a few lines at once. So this is called all
  // through their work.
  template <int kLines = 12>
  [[gnu::always_inline]] void FetchAhead() {
    if (ahead_.begin >= ahead_.end) {
      if (next_run_ == run_count_) return;
      ahead_ = runs_[next_run_++];
    }
    SPANWISE_UNROLL
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(ahead_.begin + i * kLineWords, 0, 2);
    ahead_.begin += kLines * kLineWords;
  }

 private:
  // So many take long enough to hide all of the next block's fetching.
  static constexpr int kManyQueries = 4 * kTileRows;

  struct Run {
    const float* begin;
    const float* end;
  };

  void LookAhead(const Context& context, int start) {
    const CpuKvStore& kv = work_.kv;
    ahead_ = {};
    next_run_ = run_count_ = 0;
    ForEachPiece(context, start, [&](int /*column*/, int page, int count, int /*shift*/) {
      const float* keys = kv.Key(work_.layer, work_.kv_head, page - page % kKeyTile);
      const float* values = kv.Value(work_.layer, work_.kv_head, page);
      runs_[run_count_++] = {keys, keys + kv.words.key * kKeyTile};
      runs_[run_count_++] = {values, values + count * kv.words.value};
    });
  }

  // Calls visit(column, page, count, shift) for each run of the block at `start` in one key tile.
  template <class Visit>
  static void ForEachPiece(const Context& context, int start, const Visit& visit) {
    const int end = std::min(start + kBlock, context.ends.back());
    size_t index =
        std::upper_bound(context.ends.begin(), context.ends.end(), start) - context.ends.begin();
    for (int at = start; at < end;) {
      const Extent& extent = context.extents[index];
      const int left = context.ends[index] - at;
      const int page = extent.first + extent.count - left;
      const int count = std::min({left, end - at, kKeyTile - page % kKeyTile});
      visit(at - start, page, count, extent.shift);
      at += count;
      if (count == left) ++index;
    }
  }

  const HeadWork& work_;
  const int stride_;
  float* const keys_;
  float* const values_;
  Segment segments_[kBlock];
  size_t segment_count_ = 0;
  // The memory of the next block, and what is left of the run that is being fetched.
  Run runs_[2 * kBlock];
  int run_count_ = 0;
  int next_run_ = 0;
  Run ahead_ = {};
};

}  // namespace spanwise::cpu
