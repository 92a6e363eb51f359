#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/token.h"

namespace spanwise {

class Forest;
class Lease;

// What a model has read: tokens in order, among which independent spans may stand side by side.
// Making a context computes nothing; the first job that needs its KV does. That KV then stays in
// memory while this handle, or any extension of it, lives. Dropping the last handle makes the pages
// evictable; that is all there is to "rewind". Only when no job could run otherwise is held KV
// given up, to be computed again on its next use, so that holding handles cannot deadlock.
// Cheap to copy. Safe to share between threads. May outlive its engine.
class Context {
 public:
  // This context, followed by `tokens`, which attend to all of it.
  Context Extend(std::span<const Token> tokens) const;

  // This context, followed by the pieces with the KV that they have in their sources: nothing is
  // copied. What extends the result attends to all, and stands at `position`, which must be at
  // least each piece's shift.
  struct Piece;
  Context Splice(std::span<const Piece> pieces, int64_t position) const;

  // How many tokens the next token attends to.
  int64_t size() const;
  // The position of the next token. Where spans overlap, it is less than `size()`.
  int64_t position() const;
  // Whether there is a last token, after which logits can be read.
  bool ends_in_token() const;
  // Its highest token, or one below 0 if it has any.
  Token extreme_token() const;

  // How many of the tokens whose KV it needs have none in memory.
  int64_t Missing() const;

  // A run of tokens that were read in order, for counting work apart from the cache.
  struct Strand {
    // The hash of the context before its first token. With each token, the next is their HashPair.
    uint64_t origin = 0;
    int64_t tokens_before = 0;
    std::vector<Token> tokens;
  };
  // All the strands whose KV this context needs, those of its spans included. `is_known` is asked
  // about the hashes of some contexts that it builds on, and all that those need is left out.
  std::vector<Strand> Strands(const std::function<bool(uint64_t)>& is_known = {}) const;

 private:
  friend class Forest;
  friend class Lease;
  struct Hold;
  explicit Context(std::shared_ptr<const Hold> hold) : hold_(std::move(hold)) {}

  std::shared_ptr<const Hold> hold_;
};

// The tokens numbered [begin, end) of those that `source` attends to, moved by `shift` positions.
struct Context::Piece {
  Context source;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t shift = 0;
};

}  // namespace spanwise
