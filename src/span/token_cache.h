#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/token.h"

namespace spanwise {

// The tokens of the texts that were used last. Safe to share between threads.
class TokenCache {
 public:
  using Tokens = std::shared_ptr<const std::vector<Token>>;

  // It keeps two generations, each of about 16 MB and up to this many texts.
  explicit TokenCache(size_t generation_texts = SIZE_MAX) : generation_texts_(generation_texts) {}

  // Null if they are not known.
  Tokens Find(const Digest& text) {
    const std::lock_guard lock(mutex_);
    if (const auto found = newer_.find(text); found != newer_.end()) return found->second;
    const auto found = older_.find(text);
    return found == older_.end() ? nullptr : Insert(text, found->second);
  }

  void Add(const Digest& text, Tokens tokens) {
    const std::lock_guard lock(mutex_);
    Insert(text, std::move(tokens));
  }

 private:
  static constexpr size_t kGenerationBytes = 16'000'000;
  static constexpr size_t kEntryBytes = 128;

  Tokens Insert(const Digest& text, Tokens tokens) {
    if (bytes_ > kGenerationBytes || newer_.size() >= generation_texts_) {
      older_ = std::exchange(newer_, {});
      bytes_ = 0;
    }
    bytes_ += kEntryBytes + tokens->capacity() * sizeof(Token);
    return newer_[text] = std::move(tokens);
  }

  const size_t generation_texts_;
  std::mutex mutex_;
  std::unordered_map<Digest, Tokens, Digest::Hash> newer_;
  std::unordered_map<Digest, Tokens, Digest::Hash> older_;
  size_t bytes_ = 0;
};

}  // namespace spanwise
