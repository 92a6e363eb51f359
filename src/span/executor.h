// Runs a span query on an engine.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/poll.h"
#include "engine/engine.h"
#include "engine/job.h"
#include "engine/tally.h"
#include "span/query.h"

namespace spanwise {

struct SpanGeneration {
  std::string text;
  FinishReason finish_reason = FinishReason::kStop;
  // The seed that covered it: its own, that of the nearest g around it, or else the one drawn for
  // this run, which is under 2^53. Giving each outermost g its `seed` repeats the run.
  uint64_t seed = 0;
  // How many g nodes stand around it. Those at 0 make up the result's text.
  int depth = 0;

  bool operator==(const SpanGeneration&) const = default;
};

struct SpanResult {
  // The text of each outermost g, in the order written, with a blank line between them.
  std::string text;
  // Every generation, in the order written: a g comes before those in its input.
  std::vector<SpanGeneration> generations;

  bool operator==(const SpanResult&) const = default;
};

// Counts the work in `tally`, and leaves its clock running. Throws an Error that names the node if
// the query is malformed, asks for another model or has a prompt that is too long; whatever can be
// known from the query alone is refused before the weights load.
SpanResult RunSpanQuery(Engine& engine, const SpanNode& query, const std::shared_ptr<Tally>& tally,
                        const Poll& poll = NeverStop);

}  // namespace spanwise
