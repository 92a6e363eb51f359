#include "span/embeddings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "span/retrieval/chunks.h"

namespace spanwise {
namespace {

// So many are computed, by each server, between two writes to the store.
constexpr size_t kBatchTexts = 64;
constexpr size_t kTextsBetweenPolls = 256;

double Dot(const float* a, const float* b, size_t width) {
  return std::inner_product(a, a + width, b, 0.0);
}

}  // namespace

Embeddings::Embeddings(Embedder& embedder, AnswerStore* store, Tally& tally, Poll poll)
    : embedder_(embedder),
      store_(store),
      tally_(tally),
      poll_(std::move(poll)),
      known_(store, embedder.identity(), tally) {}

std::vector<float> Embeddings::Compute(std::span<const std::string_view> texts, bool truncate) {
  const WordPiece& tokenizer = embedder_.tokenizer();
  std::vector<std::vector<std::string>> passages;
  std::vector<std::string_view> all;
  for (const std::string_view text : texts) {
    const bool is_cut = !truncate && tokenizer.Encode(text).size() > embedder_.most_tokens();
    passages.push_back(is_cut ? CutIntoPassages(text, tokenizer, embedder_.most_tokens())
                              : std::vector{std::string(text)});
    all.insert(all.end(), passages.back().begin(), passages.back().end());
    if (passages.size() % kTextsBetweenPolls == 0) poll_();
  }
  const std::vector<float> vectors = embedder_.Embed(all, poll_, tally_.is_urgent());
  std::vector<float> means;
  for (const float* vector = vectors.data(); const std::vector<std::string>& parts : passages) {
    std::vector<float> sum(width());
    for (const std::string& part : parts) {
      const float weight = parts.size() > 1 ? float(tokenizer.Encode(part).size()) : 1;
      for (float& element : sum) element += weight * *vector++;
    }
    const double length = parts.size() > 1 ? std::sqrt(Dot(sum.data(), sum.data(), width())) : 1;
    for (const float element : sum) means.push_back(static_cast<float>(element / length));
  }
  return means;
}

std::pair<std::vector<float>, std::vector<size_t>> Embeddings::Distinct(
    std::span<const std::string_view> texts, bool truncate) {
  const auto key_of = [&](std::string_view text) { return DigestOf(text, {truncate ? 1U : 0U}); };
  const size_t bytes = width() * sizeof(float);
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<size_t> order;
  std::vector<float> vectors;
  std::vector<std::string_view> missing;
  for (const std::string_view text : texts) {
    const auto [entry, is_new] = numbers.try_emplace(text, numbers.size());
    order.push_back(entry->second);
    if (!is_new) continue;
    vectors.resize(vectors.size() + width());
    if (const std::string* known = known_.Find(key_of(text)); known && known->size() == bytes) {
      std::memcpy(&vectors[entry->second * width()], known->data(), bytes);
    } else {
      missing.push_back(text);
    }
  }
  const size_t most = store_ ? kBatchTexts * embedder_.servers() : missing.size();
  for (size_t first = 0; first < missing.size(); first += most) {
    const auto batch = std::span(missing).subspan(first, std::min(most, missing.size() - first));
    const std::vector<float> made = Compute(batch, truncate);
    for (const float* vector = made.data(); const std::string_view text : batch) {
      std::copy_n(vector, width(), &vectors[numbers[text] * width()]);
      known_.Add(key_of(text), {reinterpret_cast<const char*>(vector), bytes});
      tally_.AddEmbedded();
      vector += width();
    }
    if (store_) store_->Flush();
  }
  return {std::move(vectors), std::move(order)};
}

std::vector<float> Embeddings::Of(std::span<const std::string_view> texts, bool truncate) {
  const auto [vectors, order] = Distinct(texts, truncate);
  std::vector<float> all;
  for (const size_t number : order)
    std::copy_n(&vectors[number * width()], width(), std::back_inserter(all));
  return all;
}

std::vector<double> Embeddings::Cosines(std::span<const std::string_view> pairs, bool truncate) {
  const auto [vectors, order] = Distinct(pairs, truncate);
  std::vector<double> cosines;
  for (size_t i = 0; i < order.size(); i += 2) {
    const double dot = Dot(&vectors[order[i] * width()], &vectors[order[i + 1] * width()], width());
    cosines.push_back(std::clamp(dot, -1.0, 1.0));
  }
  return cosines;
}

}  // namespace spanwise
