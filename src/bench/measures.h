// What the benchmarks measure without a front door in the way.
#pragma once

#include <cstdint>
#include <span>

#include "base/poll.h"
#include "engine/engine.h"
#include "engine/tally.h"

namespace spanwise {

// Prompts of random tokens, submitted together.
struct Load {
  int streams = 1;
  int prompt_tokens = 1;
  // For each stream. With 1, the load is a bare prefill.
  int generated_tokens = 1;
  // Loads with other seeds find next to nothing of one another in the cache.
  uint32_t seed = 0;
};

Stats RunLoad(Engine& engine, const Load& load, const Poll& poll);

// The mean KL divergence of `engine`'s next token from `reference`'s, after each token in the
// second half of `tokens` but the last.
double MeanDivergence(Engine& reference, Engine& engine, std::span<const Token> tokens,
                      const Poll& poll);

}  // namespace spanwise
