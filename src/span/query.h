// The tree of a span query, and how one is read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_layout.h"

namespace spanwise {

inline constexpr int64_t kMaxQueryBytes = 32'000'000;
inline constexpr int kMaxQueryDepth = 100;
// These two count what is in a repeat once for each sample.
inline constexpr int64_t kMaxQueryNodes = 200'000;
inline constexpr int64_t kMaxQueryGenerations = 10'000;

struct SpanOptions {
  // Empty: the engine's.
  std::string model;
  int max_tokens = 512;
  float temperature = 0.6F;
  // Also covers the g nodes inside that have none.
  std::optional<uint64_t> seed;

  bool operator==(const SpanOptions&) const = default;
};

struct SpanNode {
  enum class Kind { kMessage, kCross, kPlus, kSeq, kPar, kGenerate, kRepeat };

  Kind kind = Kind::kMessage;
  // Of a message.
  Role role = Role::kUser;
  std::string text;
  // A g has one child, its input. A repeat has one, a g.
  std::vector<SpanNode> children;
  // Of a g.
  SpanOptions options;
  // Of a repeat.
  int64_t count = 1;

  bool operator==(const SpanNode&) const = default;
};

// Reads a query in JSON or as an s-expression, and checks it as CheckSpanQuery does. Throws an
// Error that gives the line and column, or the node, and the cause.
SpanNode ParseSpanQuery(std::string_view text);

// Throws an Error, which names the node, unless `query` is well formed, generates something and is
// within the limits above.
void CheckSpanQuery(const SpanNode& query);

}  // namespace spanwise
