#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/recent.h"
#include "base/token.h"

namespace spanwise {

// The tokens of the texts that were used last. Safe to share between threads.
class TokenCache {
 public:
  using Tokens = std::shared_ptr<const std::vector<Token>>;

  // It keeps two generations, each of about 16 MB and up to this many texts.
  explicit TokenCache(size_t generation_texts = SIZE_MAX)
      : texts_(kGenerationBytes,
               [least = kGenerationBytes / generation_texts](const Tokens& tokens) {
                 return std::max(least, kEntryBytes + tokens->capacity() * sizeof(Token));
               }) {}

  // Null if they are not known.
  Tokens Find(const Digest& text) {
    const std::lock_guard lock(mutex_);
    const Tokens* found = texts_.Find(text);
    return found != nullptr ? *found : nullptr;
  }

  void Add(const Digest& text, Tokens tokens) {
    const std::lock_guard lock(mutex_);
    texts_.Add(text, std::move(tokens));
  }

 private:
  static constexpr size_t kGenerationBytes = 16'000'000;
  static constexpr size_t kEntryBytes = 128;

  std::mutex mutex_;
  Recent<Tokens> texts_;
};

}  // namespace spanwise
