#include "span/decoding/constrained.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "engine/ranking.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

constexpr size_t kMostForcedBytes = 4096;

// As much of `bytes` as can be tokenized.
std::string WholeCharacters(std::string bytes) {
  if (!bytes.empty() && (bytes[0] & 0xC0) == 0x80) return "";
  while (RepairUtf8(bytes) != bytes) bytes.pop_back();
  return bytes;
}

// A token's logit over the temperature, plus this, is highest with just its probability. That holds
// among any set of tokens, so the allowed ones need not be listed.
float GumbelNoise(uint64_t random) {
  return static_cast<float>(-std::log(-std::log((double(random >> 12) + 0.5) * 0x1p-52)));
}

class ConstrainedPilot final : public Pilot {
 public:
  ConstrainedPilot(const Tokenizer& tokenizer, Constraint constraint)
      : tokenizer_(tokenizer), rules_(std::move(constraint)), language_(*rules_.language) {
    answer_.state = language_.Start();
    Force(answer_);
  }

  std::vector<Move> Next(std::span<const std::vector<float>> logits) override {
    for (size_t i = 0; i < std::min(logits.size(), looks_.size()) && GoesOn(answer_); ++i) {
      const std::optional<Token> token =
          rules_.shaping ? ChooseShaped(logits[i]) : Choose(logits[i], rules_.temperature);
      if (!token) return {};
      if (!answer_.held) streak_ = token == Guess(answer_) ? streak_ + 1 : 0;
      Take(answer_, *token);
      if (i + 1 == looks_.size() || token != fed_[looks_[i]]) break;
    }
    return Plan();
  }

  Outcome Result() const override {
    if (!answer_.is_over) return {.finish_reason = FinishReason::kLength};
    return {.text = answer_.text};
  }

 private:
  struct Answer {
    Language::State state;
    std::string text;
    std::vector<Token> tokens;
    // The last token of a forced text is not fed, since a longer one may join it to what follows.
    std::optional<Token> held;
    bool is_over = false;
  };
  // How much of a token the language takes.
  struct Walk {
    Language::State state;
    size_t bytes = 0;
    bool ends = false;
  };

  bool GoesOn(const Answer& answer) const {
    return !answer.is_over && std::ssize(answer.tokens) <= rules_.max_tokens;
  }

  // A token that leaves the language ends the answer, if that was whole somewhere on the way.
  // `first` is the state after its first byte, if that is known.
  std::optional<Walk> Try(const Answer& answer, Token token,
                          const Language::State* first = nullptr) const {
    const std::string_view bytes = tokenizer_.Bytes(token);
    if (answer.held && bytes.size() < tokenizer_.Bytes(*answer.held).size()) return std::nullopt;
    std::optional<Walk> whole;
    if (Language::IsWhole(answer.state)) whole = {.ends = true};
    if (bytes.empty()) return whole;
    Walk walk = {first ? *first : language_.After(answer.state, bytes[0]), 1};
    for (; !walk.state.empty(); walk.state = language_.After(walk.state, bytes[walk.bytes++])) {
      if (walk.bytes == bytes.size()) return walk;
      if (Language::IsWhole(walk.state)) whole = {.bytes = walk.bytes, .ends = true};
    }
    return whole;
  }

  // Returns whether the token is allowed.
  bool Take(Answer& answer, Token token) const {
    std::optional<Walk> walk = Try(answer, token);
    if (!walk) return false;
    answer.text += tokenizer_.Bytes(token).substr(0, walk->bytes);
    answer.tokens.push_back(token);
    answer.state = std::move(walk->state);
    answer.is_over = walk->ends;
    if (!answer.is_over) Force(answer);
    return true;
  }

  void Force(Answer& answer) const {
    answer.held.reset();
    std::string forced;
    for (Language::State state = answer.state; forced.size() < kMostForcedBytes;) {
      const std::bitset<256> next = language_.NextBytes(state);
      if (next.none()) {
        answer.text += forced;
        answer.is_over = true;
        return;
      }
      if (next.count() > 1 || Language::IsWhole(state)) break;
      uint8_t byte = 0;
      while (!next[byte]) ++byte;
      forced += static_cast<char>(byte);
      state = language_.After(state, byte);
    }
    // The tokenizer may normalize a text, or drop some of its bytes.
    std::string_view rest = forced;
    for (const Token token : tokenizer_.Encode(WholeCharacters(forced))) {
      if (!rest.starts_with(tokenizer_.Bytes(token))) return;
      rest.remove_prefix(tokenizer_.Bytes(token).size());
      if (const std::optional<Token> sure = std::exchange(answer.held, token)) {
        for (const char byte : tokenizer_.Bytes(*sure))
          answer.state = language_.After(answer.state, byte);
        answer.text += tokenizer_.Bytes(*sure);
        answer.tokens.push_back(*sure);
      }
    }
  }

  // None if the vocabulary lacks a byte that must come.
  std::optional<Token> Choose(std::span<const float> logits, float temperature) const {
    const uint64_t random = HashPair(rules_.seed, answer_.tokens.size());
    const bool may_end = Language::IsWhole(answer_.state);
    const std::bitset<256> next = language_.NextBytes(answer_.state);
    Ranking ranks;
    for (Token token = 0; token < std::ssize(logits); ++token) {
      const std::string_view bytes = tokenizer_.Bytes(token);
      if (!may_end && (bytes.empty() || !next[static_cast<uint8_t>(bytes[0])])) continue;
      const float noise = temperature > 0 ? temperature * GumbelNoise(HashPair(random, token)) : 0;
      ranks.Add(token, logits[token] + noise);
    }
    if (ranks.empty()) return std::nullopt;
    if (const Token best = ranks.Next().first; Try(answer_, best)) return best;
    std::array<Language::State, 256> firsts;
    while (!ranks.empty()) {
      const Token token = ranks.Next().first;
      const auto byte = static_cast<uint8_t>(tokenizer_.Bytes(token)[0]);
      if (firsts[byte].empty()) firsts[byte] = language_.After(answer_.state, byte);
      if (Try(answer_, token, &firsts[byte])) return token;
    }
    return std::nullopt;
  }

  std::optional<Token> ChooseShaped(std::span<const float> logits) const {
    std::vector<float> shaped(logits.begin(), logits.end());
    Shape(*rules_.shaping, rules_.temperature, answer_.tokens, shaped);
    const std::optional<Token> token = Choose(shaped, rules_.temperature);
    if (token && shaped[*token] > kCutLogit) return token;
    shaped.assign(logits.begin(), logits.end());
    Shape(*rules_.shaping, 0, answer_.tokens, shaped);
    return Choose(shaped, 0);
  }

  std::optional<Token> Guess(const Answer& answer) const {
    if (answer.held) return answer.held;
    const std::vector<Token> tokens =
        tokenizer_.Encode(WholeCharacters(language_.Guess(answer.state)));
    return tokens.empty() ? std::nullopt : std::optional(tokens[0]);
  }

  // Beside held tokens, it drafts as many as have just been guessed right, so at most half are
  // lost.
  std::vector<Move> Plan() {
    std::vector<Move> moves;
    looks_.clear();
    int done = static_cast<int>(std::ranges::mismatch(fed_, answer_.tokens).in1 - fed_.begin());
    Answer draft = answer_;
    for (int guesses = streak_; GoesOn(draft);) {
      fed_ = draft.tokens;
      moves.push_back({{}, done, {fed_.begin() + done, fed_.end()}});
      if (done > 0) moves.back().before = {{0, done}};
      looks_.push_back(done = static_cast<int>(fed_.size()));
      if (!rules_.drafts || moves.size() > kMostDrafts || (!draft.held && guesses-- <= 0)) break;
      const std::optional<Token> guess = Guess(draft);
      if (!guess || !Take(draft, *guess)) break;
    }
    return moves;
  }

  const Tokenizer& tokenizer_;
  const Constraint rules_;
  const Language& language_;
  Answer answer_;
  // What the slots hold, and after how many of those each of the last moves reads.
  std::vector<Token> fed_;
  std::vector<int> looks_;
  // How many tokens in a row were the language's guess.
  int streak_ = 0;
};

}  // namespace

Steer Constrain(const Tokenizer& tokenizer, Constraint constraint) {
  const int slots = constraint.max_tokens;
  return {std::make_shared<ConstrainedPilot>(tokenizer, std::move(constraint)), slots, true};
}

std::string Unfinished(int max_tokens) {
  return "its answer is not complete after " + FormatCount(max_tokens) +
         " tokens, which is all that max_tokens and the model's context allow";
}

}  // namespace spanwise
