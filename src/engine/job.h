// What the engine is asked to do, and what it answers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/extent.h"
#include "base/token.h"
#include "engine/shaping.h"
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
  // Report each token but the last as it is made.
  bool stream = false;
  // Whether the tokens so far are enough. Called on the engine's thread.
  std::function<bool(std::span<const Token>)> stops;
  // With one, tokens are drawn on the host. Its tokens must be in the vocabulary.
  std::shared_ptr<const Shaping> shaping;
};

// Computes the context's KV and nothing else.
struct Prefill {
  // Look for it on disk first, and leave it there. The context must have no pieces.
  bool on_disk = false;
};

// Finds how much attention `tokens`, put after the context, give each of its tokens.
struct Survey {
  std::vector<Token> tokens;
};

struct Outcome;

// Makes an answer from logits, in turns. It has slots for the KV of tokens that follow the context,
// in a line or as a tree. It is called on the engine's thread, even after its caller has gone.
class Pilot {
 public:
  // Of the moves of one turn that read the whole vocabulary, at most so many follow the first.
  static constexpr int kMostDrafts = 16;

  // Puts tokens in the slots from `slot` on, and reads logits after the last.
  struct Move {
    // The slots that they attend to, in order, which earlier moves have filled.
    std::vector<Extent> before;
    int slot = 0;
    // With none, and nothing before, it reads after the context.
    std::vector<Token> tokens;
    // As in Read.
    std::vector<Token> wanted;
  };

  virtual ~Pilot() = default;

  // Takes the logits of each of its last moves, and gives the next. Once it has given none, it is
  // done. The moves of one turn may share a step.
  virtual std::vector<Move> Next(std::span<const std::vector<float>> logits) = 0;
  virtual Outcome Result() const = 0;
};

struct Steer {
  std::shared_ptr<Pilot> pilot;
  int slots = 0;
  // Whether any move may want the whole vocabulary's logits.
  bool reads_vocabulary = false;
};

using JobTask = std::variant<Read, Generate, Prefill, Survey, Steer>;

struct Job {
  // Comes back in the outcome.
  size_t tag = 0;
  // To read, generate or steer, it must end in a token, not in pieces.
  Context context;
  JobTask task;
  // Only other jobs read its answer, so its first token is not the query's.
  bool is_inner = false;
};

enum class FinishReason { kStop, kLength };

struct Outcome {
  size_t tag = 0;
  // Of a Read.
  std::vector<float> logits;
  // Of a Generate, without the end-of-turn token.
  std::vector<Token> tokens;
  FinishReason finish_reason = FinishReason::kStop;
  // One for each of `tokens`, if the shaping asks for them.
  std::vector<TokenOdds> odds;
  // Of a Steer, as is `finish_reason`.
  std::string text;
  // Of a Survey.
  std::vector<uint64_t> attention;
  // The job goes on, and `tokens` is its latest.
  bool partial = false;
};

}  // namespace spanwise
