// What the engine is asked to do, and what it answers.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "base/token.h"
#include "kv/context.h"

namespace spanwise {

// Reads logits for the token after the context.
struct Read {
  // Whose logits. Empty: the whole vocabulary's.
  std::vector<Token> tokens;
};

// Continues the context up to an end-of-turn token.
struct Generate {
  // At least 1. Generation also ends where the model's context does.
  int max_tokens = 512;
  // 0 is greedy.
  float temperature = 0;
  // A sample is a function of the logits, this seed and the number of tokens before it.
  uint64_t seed = 0;
  // Go on to `max_tokens` whatever the model says, for benchmarks.
  bool ignore_end = false;
};

struct Job {
  // Comes back in the outcome.
  size_t tag = 0;
  // Must end in a token, not in spans.
  Context context;
  std::variant<Read, Generate> task;
};

enum class FinishReason { kStop, kLength };

struct Outcome {
  size_t tag = 0;
  // Of a Read.
  std::vector<float> logits;
  // Of a Generate, without the end-of-turn token.
  std::vector<Token> tokens;
  FinishReason finish_reason = FinishReason::kStop;
};

}  // namespace spanwise
