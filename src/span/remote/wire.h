// The requests of /v1/worker/ask and /v1/worker/calls. For source files only.
#pragma once

#include <tuple>
#include <vector>

#include "engine/wire.h"
#include "span/caller.h"
#include "span/plan.h"
#include "span/result.h"

namespace spanwise {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AnswerForm, kind, labels, with_probabilities, text, max_tokens,
                                   temperature, drafts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Caller::Head, key, frame, brief_tokens, tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Routine::Step, kind, numbers, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Routine::Column, level, cuts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Routine::Prompt, head, tail, form, seed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Routine::Row, heads, counts, lists)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Routine, root, columns, prompts, lists, rows)

// A session is all that one query has sent over one connection. It numbers its heads, tails,
// documents and forms as they come, so each is sent once.
struct AskRequest {
  uint64_t session = 0;
  // How many requests of the session came before. With 0, the server forgets those of any other.
  uint64_t turn = 0;
  // Whether the numbers start again from 0.
  bool forgets = false;
  bool shares_prefixes = true;
  std::vector<Caller::Head> heads;
  std::vector<std::vector<Token>> tails;
  // For the heads whose answers quote them.
  std::vector<std::pair<size_t, std::string>> documents;
  std::vector<AnswerForm> forms;
  // Each call's head, tail, form and seed, one call after another.
  std::vector<uint64_t> calls;
  // Instead of those, if it has rows.
  Routine routine;
  // The visit that holds these documents, or 0, and all that still hold theirs.
  uint64_t visit = 0;
  std::vector<uint64_t> visits;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AskRequest, session, turn, forgets, shares_prefixes, heads,
                                   tails, documents, forms, calls, routine, visit, visits)
inline constexpr size_t kCallNumbers = 4;
// A client forgets before its session has this many tokens, bytes of text and entries.
inline constexpr size_t kMostSessionSize = 4'000'000;
inline constexpr size_t kMostSessionForms = 64;
inline constexpr size_t kMostVisits = 64;

// In a line's "replies": the call, its score, its text and whether it is cut. The call is its
// number in the request, or a routine's row, column and prompt.
using WireReply = std::tuple<std::vector<size_t>, double, std::string, bool>;

// A call of a span query, with the answers that it reads written in.
// NOLINTNEXTLINE(bugprone-exception-escape): the constructors of Json are noexcept.
struct WireCall {
  std::string model;
  Digest identity;
  SpanNode::Kind kind = SpanNode::Kind::kGenerate;
  // A term is [kind, role, text, children].
  Json input;
  int max_tokens = 0;
  float temperature = 0;
  std::vector<std::string> stop;
  std::string schema;
  std::vector<std::string> labels;
  uint64_t stream = 0;
  // Whether its text is wanted as it grows.
  bool is_shown = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WireCall, model, identity, kind, input, max_tokens, temperature,
                                   stop, schema, labels, stream, is_shown)
inline constexpr size_t kMostWireCalls = 2048;

}  // namespace spanwise
