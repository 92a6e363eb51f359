#pragma once

#include <optional>
#include <string>

#include "base/recent.h"
#include "engine/answer_store.h"
#include "engine/tally.h"

namespace spanwise {

// One query's answers that are more than a score: its own recent ones, and all on disk. For one
// thread at a time.
class KnownTexts {
 public:
  // `store` may be null. In it, answers are filed under `fingerprint`. Both it and `tally` must
  // outlive this.
  KnownTexts(AnswerStore* store, const Digest& fingerprint, Tally& tally);

  // One from the disk is counted as stored, and becomes this query's own. Null if there is none.
  // Valid until the next call.
  const std::string* Find(const Digest& key);
  // The same, but one from the disk is not counted or kept.
  std::optional<std::string> Peek(const Digest& key);
  void Add(const Digest& key, std::string text);
  // The same, but not on disk.
  const std::string& Remember(const Digest& key, std::string text);

 private:
  AnswerStore* const store_;
  const Digest fingerprint_;
  Tally& tally_;
  Recent<std::string> texts_;
};

}  // namespace spanwise
