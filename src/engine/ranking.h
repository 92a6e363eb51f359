#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/token.h"

namespace spanwise {

// Gives tokens from the likeliest down, and of equals the first. Few are ever wanted, and most
// often one, so it sorts no more than it must.
class Ranking {
 public:
  Ranking() = default;
  // Of the whole vocabulary.
  explicit Ranking(std::span<const float> logits) {
    ranks_.reserve(logits.size());
    for (const float logit : logits) Add(static_cast<Token>(ranks_.size()), logit);
  }

  // Before any is taken.
  void Add(Token token, float logit) { ranks_.emplace_back(logit, -token); }

  bool empty() const { return ranks_.empty(); }

  std::pair<Token, float> Next() {
    if (taken_ == 0) std::swap(*std::ranges::max_element(ranks_), ranks_.back());
    if (taken_ == 1) std::ranges::make_heap(ranks_);
    if (taken_++ > 0) std::ranges::pop_heap(ranks_);
    const auto [logit, negated] = ranks_.back();
    ranks_.pop_back();
    return {-negated, logit};
  }

 private:
  std::vector<std::pair<float, Token>> ranks_;
  size_t taken_ = 0;
};

}  // namespace spanwise
