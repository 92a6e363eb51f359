#include "engine/least_work.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/hash.h"

namespace spanwise {

int64_t DistinctHashes::Add(uint64_t hash) {
  if (!Insert(hash)) return 0;
  const int64_t stands_for = weight();
  if (2 * size_ > slots_.size()) {
    const bool full = size_ > most_;
    thinning_ += full ? 1 : 0;
    size_ = 0;
    std::vector<uint64_t> slots(slots_.size() * (full ? 1 : 2));
    for (const uint64_t kept : std::exchange(slots_, std::move(slots))) Insert(kept);
  }
  return stands_for;
}

bool DistinctHashes::Insert(uint64_t hash) {
  if (hash == 0 || std::countr_zero(hash) < thinning_) return false;
  for (size_t at = hash >> 32;; ++at) {
    uint64_t& slot = slots_[at & (slots_.size() - 1)];
    if (slot == hash) return false;
    if (slot != 0) continue;
    slot = hash;
    ++size_;
    return true;
  }
}

void LeastWork::Add(const Context& prompt, int64_t generated, const CostModel& cost) {
  Model& model = models_.try_emplace(&cost, Model{cost}).first->second;
  const uint64_t salt = HashPair(1, reinterpret_cast<uintptr_t>(&cost));
  const auto is_counted = [&](uint64_t hash) {
    return std::exchange(counted_[hash % counted_.size()], hash ^ salt) == (hash ^ salt);
  };
  for (const Context::Strand& strand : prompt.Strands(is_counted)) {
    hashes_.clear();
    for (uint64_t hash = strand.origin; const Token token : strand.tokens) {
      hash = HashPair(hash, token);
      beginnings_.Prefetch(hashes_.emplace_back(hash ^ salt));
    }
    for (size_t length = 0; length < hashes_.size(); ++length) {
      const int64_t tokens = beginnings_.Add(hashes_[length]);
      prompt_tokens_ += tokens;
      variance_ += static_cast<double>(tokens * (tokens - 1));
      model.prompts.tokens += static_cast<double>(tokens);
      model.prompts.pairs += static_cast<double>(tokens * (strand.tokens_before + length + 1));
    }
  }
  const auto decoded = static_cast<double>(std::max<int64_t>(generated - 1, 0));
  model.generations.tokens += decoded;
  model.generations.pairs += decoded * (static_cast<double>(prompt.size()) + (decoded + 1) / 2);
  model.generations.samples += static_cast<double>(generated);
  model.generations.passes = std::max(model.generations.passes, static_cast<double>(generated));
}

void LeastWork::AddUnkept(int64_t tokens, int64_t size, const CostModel& cost) {
  Work& work = models_.try_emplace(&cost, Model{cost}).first->second.prompts;
  prompt_tokens_ += tokens;
  work.tokens += static_cast<double>(tokens);
  work.pairs += static_cast<double>(tokens * size);
}

int64_t LeastWork::doubt() const { return std::llround(4 * std::sqrt(variance_)); }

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
