// A call's stream is a hash of its seed, its input and how many calls with the same seed and input
// come before it. "Before" is in the normal form, where the children of a plus are sorted by a hash
// of all that bears on their answers, so the order in which they were written cannot matter.
#include "span/plan.h"

#include <algorithm>
#include <bit>
#include <span>
#include <unordered_map>

#include "base/hash.h"

namespace spanwise {
namespace {

using NodeKind = SpanNode::Kind;
using PartKind = PromptPart::Kind;

// Sorts and hashes a group whose children are complete.
void Seal(PromptPart& group) {
  if (group.kind == PartKind::kIndependent) {
    std::ranges::stable_sort(group.children, {}, &PromptPart::hash);
  }
  group.hash = static_cast<uint64_t>(group.kind);
  for (const PromptPart& child : group.children) group.hash = HashPair(group.hash, child.hash);
}

// Adds `part` to `group`, and keeps the normal form.
void Adopt(PromptPart part, PromptPart& group) {
  const bool is_group = part.kind == PartKind::kOrdered || part.kind == PartKind::kIndependent;
  if (is_group && part.children.empty()) return;
  if (part.kind == group.kind || (part.kind == PartKind::kOrdered && part.children.size() == 1)) {
    for (PromptPart& child : part.children) Adopt(std::move(child), group);
    return;
  }
  if (is_group) Seal(part);
  group.children.push_back(std::move(part));
}

class Planner {
 public:
  SpanPlan Run(const SpanNode& query, uint64_t seed) && {
    PromptPart all;
    Add(query, {.seed = seed, .after = NewStep(), .before = NewStep()}, all);
    AssignStreams(all);
    return std::move(plan_);
  }

 private:
  struct Scope {
    uint64_t seed = 0;
    int depth = 0;
    // The calls in the scope run between these two steps.
    size_t after = 0;
    size_t before = 0;
  };

  size_t NewStep() {
    plan_.steps.emplace_back();
    return plan_.steps.size() - 1;
  }

  void Order(size_t first, size_t second) {
    plan_.steps[first].next.push_back(second);
    ++plan_.steps[second].waits_for;
  }

  // Adds what `node` yields to `group`.
  void Add(const SpanNode& node, const Scope& scope, PromptPart& group) {
    if (node.kind == NodeKind::kMessage) {
      group.children.push_back(Message(node));
    } else if (node.kind == NodeKind::kGenerate) {
      group.children.push_back(Answer(node, scope));
    } else if (node.kind == NodeKind::kRepeat) {
      const int written_before = written_;
      for (int64_t i = 0; i < node.count; ++i) {
        written_ = written_before;
        Add(node.children[0], scope, group);
      }
    } else if (node.kind == NodeKind::kSeq) {
      Adopt(InTurn(node, scope), group);
    } else {
      PromptPart list{node.kind == NodeKind::kPlus ? PartKind::kIndependent : PartKind::kOrdered};
      for (const SpanNode& child : node.children) Add(child, scope, list);
      Adopt(std::move(list), group);
    }
  }

  PromptPart InTurn(const SpanNode& node, const Scope& scope) {
    PromptPart list;
    Scope turn = scope;
    for (const SpanNode& child : node.children) {
      turn.before = NewStep();
      Order(turn.after, turn.before);
      Add(child, turn, list);
      turn.after = turn.before;
    }
    Order(turn.after, scope.before);
    return list;
  }

  PromptPart Message(const SpanNode& node) {
    const auto [entry, is_new] = messages_.try_emplace(&node);
    if (is_new) {
      entry->second = {
          .kind = PartKind::kMessage,
          .index = plan_.messages.size(),
          .hash = HashBytes(std::as_bytes(std::span(node.text)), static_cast<uint64_t>(node.role))};
      plan_.messages.push_back(&node);
    }
    return entry->second;
  }

  PromptPart Answer(const SpanNode& node, const Scope& scope) {
    const size_t index = plan_.calls.size();
    const size_t step = NewStep();
    const uint64_t seed = node.options.seed.value_or(scope.seed);
    plan_.steps[step].call = index;
    plan_.calls.push_back(
        {.node = &node, .number = ++written_, .depth = scope.depth, .seed = seed, .step = step});
    Order(scope.after, step);
    Order(step, scope.before);

    PromptPart input;
    Add(node.children[0], {seed, scope.depth + 1, scope.after, step}, input);
    Seal(input);
    uint64_t hash = HashPair(seed, input.hash);
    hash = HashPair(hash, node.options.max_tokens);
    hash = HashPair(hash, std::bit_cast<uint32_t>(node.options.temperature));
    plan_.calls[index].input = std::move(input);
    return {.kind = PartKind::kAnswer, .index = index, .hash = hash};
  }

  void AssignStreams(const PromptPart& part) {
    for (const PromptPart& child : part.children) AssignStreams(child);
    if (part.kind != PartKind::kAnswer) return;
    SpanPlan::Call& call = plan_.calls[part.index];
    // Without the call's own `max_tokens`, so that raising it continues the same sample.
    const uint64_t identity = HashPair(call.seed, call.input.hash);
    call.stream = HashPair(identity, occurrences_[identity]++);
    AssignStreams(call.input);
  }

  SpanPlan plan_;
  int written_ = 0;
  std::unordered_map<const SpanNode*, PromptPart> messages_;
  std::unordered_map<uint64_t, uint64_t> occurrences_;
};

}  // namespace

SpanPlan PlanSpanQuery(const SpanNode& query, uint64_t seed) { return Planner().Run(query, seed); }

}  // namespace spanwise
