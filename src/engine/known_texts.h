#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "base/hash.h"
#include "engine/answer_store.h"
#include "engine/tally.h"

namespace spanwise {

// One query's answers that are more than a score: its own recent ones, and all on disk. For one
// thread at a time.
class KnownTexts {
 public:
  // `store` may be null. In it, answers are filed under `fingerprint`. Both it and `tally` must
  // outlive this.
  KnownTexts(AnswerStore* store, const Digest& fingerprint, Tally& tally)
      : store_(store), fingerprint_(fingerprint), tally_(tally) {}

  // One from the disk is counted as stored, and becomes this query's own. Null if there is none.
  // Valid until the next call.
  const std::string* Find(const Digest& key);
  // The same, but it is not counted or kept.
  std::optional<std::string> Peek(const Digest& key) const;
  void Add(const Digest& key, std::string text);
  // The same, but not on disk.
  const std::string& Remember(const Digest& key, std::string text);

 private:
  using Texts = std::unordered_map<Digest, std::string, Digest::Hash>;

  AnswerStore* const store_;
  const Digest fingerprint_;
  Tally& tally_;
  Texts recent_;
  Texts older_;
  size_t recent_bytes_ = 0;
};

}  // namespace spanwise
