#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/recent.h"
#include "engine/answer_store.h"

namespace spanwise {

class Tally;

// An engine's recent answers. Safe to share between threads.
class AnswerMemory {
 public:
  // It holds at least the last this many, and at most twice that and one document's.
  explicit AnswerMemory(size_t answers = 200'000);

 private:
  friend class KnownAnswers;
  // Queries are numbered from 1.
  struct Entry {
    double score = 0;
    uint32_t used_by = 0;
    // The query that found it kept for good.
    uint32_t kept_for = 0;
  };
  struct Document {
    std::unordered_map<uint64_t, Entry> answers;
    // The query that last looked it up in the store.
    uint32_t read_by = 0;
  };

  // Needs the lock. Valid until the next call.
  Document& Touch(const Digest& key);

  std::atomic<uint32_t> queries_ = 0;
  std::mutex mutex_;
  Recent<Document> documents_;
};

// One query's view of the answers in memory and on disk. For one thread at a time.
class KnownAnswers {
 public:
  // `store` may be null. In it, documents are filed under `fingerprint`. All must outlive this.
  KnownAnswers(AnswerMemory& memory, AnswerStore* store, const Digest& fingerprint, Tally& tally);

  // An earlier query's answer is counted as stored, and becomes this query's own.
  std::optional<double> Find(const Digest& document, uint64_t question);
  // The same, but it is not counted, and stays the other query's.
  std::optional<double> Peek(const Digest& document, uint64_t question);
  void Add(const Digest& document, const Answer& answer);

 private:
  // Null if there is none. It may release `lock` for a while.
  AnswerMemory::Entry* Look(const Digest& document, uint64_t question,
                            std::unique_lock<std::mutex>& lock);
  Digest OnDisk(const Digest& document) const { return DigestOf(document, fingerprint_); }

  AnswerMemory& memory_;
  AnswerStore* const store_;
  const Digest fingerprint_;
  Tally& tally_;
  const uint32_t query_;
  // So that two queries on one document do not read it in turns.
  Digest last_document_;
};

}  // namespace spanwise
