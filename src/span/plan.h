// A span query with its repeats written out: the calls, what each reads, when it may run and where
// its randomness comes from. Needs no model.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "span/query.h"

namespace spanwise {

// Part of a prompt, in normal form: no group is empty or directly inside one of its own kind.
struct PromptPart {
  enum class Kind { kMessage, kAnswer, kOrdered, kIndependent };

  Kind kind = Kind::kOrdered;
  // Into the plan's messages, or for an answer, its calls.
  size_t index = 0;
  // Of the content. The children of an independent group are sorted by it.
  uint64_t hash = 0;
  std::vector<PromptPart> children;
};

struct SpanPlan {
  struct Call {
    const SpanNode* node = nullptr;
    // Which g of the query's text it is, from 1. The samples of a repeat share one.
    int number = 0;
    int depth = 0;
    // The seed that covers it, and the sampler's seed that follows from that.
    uint64_t seed = 0;
    uint64_t stream = 0;
    // Ordered, and not empty.
    PromptPart input;
    size_t step = 0;
  };

  // A call, or with none, a point at which a seq goes on. It may start once all the steps that name
  // it in `next` are done.
  struct Step {
    std::optional<size_t> call;
    size_t waits_for = 0;
    std::vector<size_t> next;
  };

  // Each message of the query once, however often it is repeated.
  std::vector<const SpanNode*> messages;
  // In the order written.
  std::vector<Call> calls;
  // The first waits for nothing, and every other follows from it.
  std::vector<Step> steps;
};

// `query` must have passed CheckSpanQuery and must outlive the plan. `seed` covers the g nodes that
// no seed of the query's does.
SpanPlan PlanSpanQuery(const SpanNode& query, uint64_t seed);

}  // namespace spanwise
