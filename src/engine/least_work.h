#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "engine/cost_model.h"
#include "kv/context.h"

namespace spanwise {

// Counts distinct hashes in bounded memory: all of them at first, and then an ever thinner sample.
class DistinctHashes {
 public:
  explicit DistinctHashes(size_t most) : most_(most) {}

  // How many hashes this one stands for: 0 if it was seen before or is outside the sample.
  int64_t Add(uint64_t hash);
  void Prefetch(uint64_t hash) const {
    __builtin_prefetch(&slots_[hash >> 32 & (slots_.size() - 1)]);
  }
  int64_t weight() const { return int64_t{1} << thinning_; }

 private:
  bool Insert(uint64_t hash);

  size_t most_;
  std::vector<uint64_t> slots_ = std::vector<uint64_t>(64);  // 0 is empty.
  size_t size_ = 0;
  int thinning_ = 0;  // The sample is the hashes that end in this many zero bits.
};

// What some calls would need from a cold start with unlimited KV memory: one token for each
// distinct beginning of a prompt. It is worked out from their tokens, and knows nothing of what the
// cache held.
class LeastWork {
 public:
  // The count is exact up to this many tokens.
  explicit LeastWork(size_t exact_tokens = 1 << 20) : beginnings_(exact_tokens) {}

  // Calls of one model must come with the same `cost` object.
  void Add(const Context& prompt, int64_t generated, const CostModel& cost);
  // Tokens that no cache could spare, each of which attends to `size` others.
  void AddUnkept(int64_t tokens, int64_t size, const CostModel& cost);

  int64_t prompt_tokens() const { return prompt_tokens_; }
  // Four standard errors of that.
  int64_t doubt() const;

  // The speed of light, if only the share `cold` of the prompts had to be computed.
  double Seconds(double cold) const;

 private:
  struct Model {
    CostModel cost;
    Work prompts;
    Work generations;
  };

  std::map<const CostModel*, Model> models_;
  DistinctHashes beginnings_;
  // Some recent contexts, all of whose tokens have been counted. Most of a call is usually one.
  std::array<uint64_t, 256> counted_{};
  std::vector<uint64_t> hashes_;  // Of one strand's beginnings.
  int64_t prompt_tokens_ = 0;
  double variance_ = 0;
};

}  // namespace spanwise
