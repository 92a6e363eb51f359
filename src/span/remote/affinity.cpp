#include "span/remote/affinity.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "base/hash.h"

namespace spanwise {
namespace {

using Kind = Term::Kind;

constexpr size_t kLatestKeys = 256;

bool IsKnown(const Term& term) { return !term.Has(Kind::kAnswer) && !term.Has(Kind::kUnknown); }

std::set<uint64_t> KnownSpans(std::span<const SpanPlan::Call> calls) {
  std::set<uint64_t> spans;
  for (const SpanPlan::Call& call : calls) {
    call.input.ForEach([&](const Term& term) {
      if (term.kind != Kind::kPlus) return;
      for (const Term& span : term.children) {
        if (IsKnown(span)) spans.insert(span.hash);
      }
    });
  }
  return spans;
}

uint64_t KeyOf(const std::set<uint64_t>& spans, const SpanPlan::Call& first) {
  // The least of several is not evenly spread.
  if (!spans.empty()) return HashPair(0, *spans.begin());
  uint64_t key = 0;
  for (const Term& term : first.input.children) {
    if (!IsKnown(term)) continue;
    key = HashPair(key, term.hash);
    if (term.role == Role::kUser) break;
  }
  return key;
}

}  // namespace

uint64_t AffinityOf(const SpanPlan::Call& call) { return KeyOf(KnownSpans({&call, 1}), call); }

uint64_t AffinityKeys::Next(const SpanPlan& plan) {
  const std::set<uint64_t> spans = KnownSpans(plan.calls);
  uint64_t key = KeyOf(spans, plan.calls.front());
  const std::lock_guard lock(mutex_);
  std::map<uint64_t, size_t> votes;
  for (const uint64_t span : spans) {
    if (const uint64_t* last = last_keys_.Find({span})) ++votes[*last];
  }
  for (const auto& [last, count] : votes) {
    const bool has_enough = count >= 2 && 2 * count >= spans.size();
    if (count == spans.size() || (has_enough && !IsCrowded(last))) key = last;
  }
  for (const uint64_t span : spans) last_keys_.Add({span}, key);
  latest_.push_back(key);
  if (latest_.size() > kLatestKeys) latest_.pop_front();
  return key;
}

// Without this, spans that are in every query would draw all of them to one server.
bool AffinityKeys::IsCrowded(uint64_t key) const {
  return std::ranges::count(latest_, key) > 2 + std::ssize(latest_) / 8;
}

}  // namespace spanwise
