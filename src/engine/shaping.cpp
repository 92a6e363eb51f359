#include "engine/shaping.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "engine/ranking.h"

namespace spanwise {
namespace {

double SumOfWeights(std::span<const float> logits, float highest, float temperature) {
  return std::accumulate(logits.begin(), logits.end(), 0.0, [&](double sum, float logit) {
    return sum + std::exp((logit - highest) / temperature);
  });
}

// Keeps the likeliest tokens for as long as `keeps` says, given the number and the weight of those
// before and the token's own weight. The first weighs 1, and always stays.
template <class Keeps>
void Cut(std::span<float> logits, float temperature, const Keeps& keeps) {
  Ranking ranking(logits);
  const auto [best, highest] = ranking.Next();
  std::ranges::fill(logits, kCutLogit);
  logits[best] = highest;
  double before = 1;
  for (int count = 1; !ranking.empty(); ++count) {
    const auto [token, logit] = ranking.Next();
    const double weight = std::exp((logit - highest) / temperature);
    if (!keeps(count, before, weight)) return;
    logits[token] = logit;
    before += weight;
  }
}

}  // namespace

void Shape(const Shaping& shaping, float temperature, std::span<const Token> generated,
           std::span<float> logits) {
  for (const auto& [token, bias] : shaping.bias) logits[token] += bias;
  if (shaping.presence_penalty != 0 || shaping.frequency_penalty != 0) {
    std::map<Token, float> counts;
    for (const Token token : generated) ++counts[token];
    for (const auto& [token, count] : counts)
      logits[token] -= shaping.presence_penalty + shaping.frequency_penalty * count;
  }
  if (temperature == 0) return;
  if (shaping.top_k > 0)
    Cut(logits, temperature, [&](int count, double, double) { return count < shaping.top_k; });
  if (shaping.top_p == 1 && shaping.min_p == 0) return;
  const double enough = shaping.top_p * SumOfWeights(logits, std::ranges::max(logits), temperature);
  Cut(logits, temperature, [&](int, double before, double weight) {
    return before < enough && weight >= shaping.min_p;
  });
}

TokenOdds OddsOf(std::span<const float> logits, Token drawn, int top) {
  const float highest = std::ranges::max(logits);
  const auto total = static_cast<float>(std::log(SumOfWeights(logits, highest, 1)));
  TokenOdds odds = {logits[drawn] - highest - total};
  for (Ranking ranking(top > 0 ? logits : logits.first(0));
       std::ssize(odds.top) < top && !ranking.empty();) {
    const auto [token, logit] = ranking.Next();
    odds.top.emplace_back(token, logit - highest - total);
  }
  return odds;
}

}  // namespace spanwise
