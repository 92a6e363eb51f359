#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "engine/cost_model.h"
#include "kv/context.h"

namespace spanwise {

// What some calls would need from a cold start with unlimited KV memory. It is worked out from
// their tokens, and knows nothing of what the cache held.
class LeastWork {
 public:
  // Calls of one model must come with the same `cost` object.
  void Add(const Context& prompt, int64_t generated, const CostModel& cost);

  int64_t prompt_tokens() const { return prompt_tokens_; }

  // The speed of light, if only the share `cold` of the prompts had to be computed.
  double Seconds(double cold) const;

 private:
  struct Model {
    CostModel cost;
    // A trie whose runs are never split: each is stored where it leaves those before it, under the
    // hash of all tokens up to and including its first.
    std::unordered_map<uint64_t, std::vector<Token>> runs;
    Work prompts;
    Work generations;
  };

  std::map<const CostModel*, Model> models_;
  int64_t prompt_tokens_ = 0;
};

}  // namespace spanwise
