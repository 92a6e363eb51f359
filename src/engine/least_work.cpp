#include "engine/least_work.h"

#include <algorithm>

#include "base/hash.h"

namespace spanwise {
namespace {

void AddTokens(int64_t before, int64_t count, Work& work) {
  work.tokens += static_cast<double>(count);
  work.pairs += static_cast<double>(count) * static_cast<double>(2 * before + count + 1) / 2;
}

}  // namespace

void LeastWork::Add(const Context& prompt, int64_t generated, const CostModel& cost) {
  Model& model = models_.try_emplace(&cost, Model{cost}).first->second;
  for (const Context::Strand& strand : prompt.Strands()) {
    uint64_t hash = strand.origin;
    for (std::span<const Token> rest = strand.tokens; !rest.empty();) {
      const auto [run, is_new] =
          model.runs.try_emplace(HashPair(hash, rest.front()), rest.begin(), rest.end());
      if (is_new) {
        const int64_t before = strand.tokens_before + std::ssize(strand.tokens) - std::ssize(rest);
        AddTokens(before, std::ssize(rest), model.prompts);
        prompt_tokens_ += std::ssize(rest);
        break;
      }
      const auto common = std::ranges::mismatch(rest, run->second).in1 - rest.begin();
      for (const Token token : rest.first(common)) hash = HashPair(hash, token);
      rest = rest.subspan(common);
    }
  }
  AddTokens(prompt.size(), std::max<int64_t>(generated - 1, 0), model.generations);
  model.generations.samples += static_cast<double>(generated);
  model.generations.passes = std::max(model.generations.passes, static_cast<double>(generated));
}

double LeastWork::Seconds(double cold) const {
  double seconds = 0;
  for (const auto& [key, model] : models_) {
    Work work = model.generations;
    work.tokens += cold * model.prompts.tokens;
    work.pairs += cold * model.prompts.pairs;
    seconds += model.cost.Seconds(work);
  }
  return seconds;
}

}  // namespace spanwise
