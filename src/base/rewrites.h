// The names in the setting `disabled_rewrites`. A rewrite changes cost, never answers.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string_view>

namespace spanwise {

enum class Rewrite : uint8_t {
  kSharePrefixes,
  kMergeCalls,
  kLiftCalls,
  kFuseStages,
  kSortRows,
  kOrderPredicates,
  kShortCircuit,
  kJoinsFirst,
  kOrderJoins,
  kStreamAnchors,
  kFirstMatch,
  kLimitWindows,
  kShareSamples,
  kPrefillAhead,
  kOrderRows,
  kDraftAhead,
  kLateGroups,
  kSendPrograms,
};

inline constexpr std::array<std::string_view, 18> kRewriteNames = {
    "share_prefixes",   "merge_calls",   "lift_calls",    "fuse_stages",   "sort_rows",
    "order_predicates", "short_circuit", "joins_first",   "order_joins",   "stream_anchors",
    "first_match",      "limit_windows", "share_samples", "prefill_ahead", "order_rows",
    "draft_ahead",      "late_groups",   "send_programs"};

struct Rewrites {
  std::bitset<kRewriteNames.size()> disabled;

  bool Has(Rewrite rewrite) const { return !disabled[static_cast<size_t>(rewrite)]; }
  bool operator==(const Rewrites&) const = default;
};

}  // namespace spanwise
