#include "engine/known_texts.h"

#include <utility>

namespace spanwise {
namespace {

// Memory has at least the last this many bytes, and at most twice that.
constexpr size_t kGenerationBytes = 64'000'000;
constexpr size_t kEntryBytes = 80;

}  // namespace

KnownTexts::KnownTexts(AnswerStore* store, const Digest& fingerprint, Tally& tally)
    : store_(store),
      fingerprint_(fingerprint),
      tally_(tally),
      texts_(kGenerationBytes, [](const std::string& text) { return kEntryBytes + text.size(); }) {}

const std::string& KnownTexts::Remember(const Digest& key, std::string text) {
  return texts_.Add(key, std::move(text));
}

const std::string* KnownTexts::Find(const Digest& key) {
  if (const std::string* known = texts_.Find(key)) return known;
  std::optional<std::string> stored = Peek(key);
  if (!stored) return nullptr;
  tally_.AddStoredAnswer();
  Add(key, std::move(*stored));
  return texts_.Find(key);
}

std::optional<std::string> KnownTexts::Peek(const Digest& key) {
  if (const std::string* known = texts_.Find(key)) return *known;
  return store_ ? store_->ReadResult(DigestOf(key, fingerprint_)) : std::nullopt;
}

void KnownTexts::Add(const Digest& key, std::string text) {
  if (store_) store_->AddResult(DigestOf(key, fingerprint_), text);
  Remember(key, std::move(text));
}

}  // namespace spanwise
