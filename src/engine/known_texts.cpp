#include "engine/known_texts.h"

#include <utility>

namespace spanwise {
namespace {

// Memory has at least the last this many bytes, and at most twice that.
constexpr size_t kGenerationBytes = 64'000'000;
constexpr size_t kEntryBytes = 80;

}  // namespace

const std::string& KnownTexts::Remember(const Digest& key, std::string text) {
  if (recent_bytes_ >= kGenerationBytes) {
    older_ = std::exchange(recent_, {});
    recent_bytes_ = 0;
  }
  recent_bytes_ += kEntryBytes + text.size();
  return recent_[key] = std::move(text);
}

const std::string* KnownTexts::Find(const Digest& key) {
  if (const auto found = recent_.find(key); found != recent_.end()) return &found->second;
  if (auto known = older_.extract(key)) return &Remember(key, std::move(known.mapped()));
  std::optional<std::string> stored;
  if (store_) stored = store_->ReadResult(DigestOf(key, fingerprint_));
  if (!stored) return nullptr;
  tally_.AddStoredAnswer();
  Add(key, std::move(*stored));
  return &recent_[key];
}

std::optional<std::string> KnownTexts::Peek(const Digest& key) const {
  for (const Texts* texts : {&recent_, &older_}) {
    if (const auto found = texts->find(key); found != texts->end()) return found->second;
  }
  return store_ ? store_->ReadResult(DigestOf(key, fingerprint_)) : std::nullopt;
}

void KnownTexts::Add(const Digest& key, std::string text) {
  if (store_) store_->AddResult(DigestOf(key, fingerprint_), text);
  Remember(key, std::move(text));
}

}  // namespace spanwise
