#include "engine/answer_memory.h"

#include <utility>

#include "engine/tally.h"

namespace spanwise {
namespace {

// What a document takes beside its answers, in answers.
constexpr size_t kDocumentSize = 5;

}  // namespace

AnswerMemory::AnswerMemory(size_t answers)
    : documents_(answers,
                 [](const Document& document) { return kDocumentSize + document.answers.size(); }) {
}

AnswerMemory::Document& AnswerMemory::Touch(const Digest& key) {
  Document* known = documents_.Find(key);
  return known != nullptr ? *known : documents_.Add(key, {});
}

KnownAnswers::KnownAnswers(AnswerMemory& memory, AnswerStore* store, const Digest& fingerprint,
                           Tally& tally)
    : memory_(memory),
      store_(store),
      fingerprint_(fingerprint),
      tally_(tally),
      query_(++memory.queries_) {}

AnswerMemory::Entry* KnownAnswers::Look(const Digest& document, uint64_t question,
                                        std::unique_lock<std::mutex>& lock) {
  const uint32_t reader = memory_.Touch(document).read_by;
  const bool again = std::exchange(last_document_, document) == document;
  if (store_ && reader != query_ && (reader == 0 || !again)) {
    lock.unlock();
    const std::vector<AnswerStore::Found> stored = store_->Read(OnDisk(document));
    lock.lock();
    AnswerMemory::Document& known = memory_.Touch(document);
    known.read_by = query_;
    for (const auto& [answer, own, kept] : stored) {
      const auto [entry, is_new] = known.answers.insert({answer.question, {answer.score}});
      memory_.documents_.AddWeight(is_new ? 1 : 0);
      if (own) entry->second.used_by = query_;
      if (kept) entry->second.kept_for = query_;
    }
  }
  auto& answers = memory_.Touch(document).answers;
  const auto found = answers.find(question);
  return found == answers.end() ? nullptr : &found->second;
}

std::optional<double> KnownAnswers::Peek(const Digest& document, uint64_t question) {
  std::unique_lock lock(memory_.mutex_);
  const AnswerMemory::Entry* found = Look(document, question, lock);
  return found != nullptr ? std::optional(found->score) : std::nullopt;
}

std::optional<double> KnownAnswers::Find(const Digest& document, uint64_t question) {
  std::unique_lock lock(memory_.mutex_);
  AnswerMemory::Entry* found = Look(document, question, lock);
  if (found == nullptr) return std::nullopt;
  AnswerMemory::Entry& entry = *found;
  if (std::exchange(entry.used_by, query_) != query_) {
    tally_.AddStoredAnswer();
    if (store_ && entry.kept_for != query_) store_->Add(OnDisk(document), {question, entry.score});
  }
  return entry.score;
}

void KnownAnswers::Add(const Digest& document, const Answer& answer) {
  if (store_) store_->Add(OnDisk(document), answer);
  const std::lock_guard lock(memory_.mutex_);
  memory_.Touch(document).answers[answer.question] = {answer.score, query_};
  memory_.documents_.AddWeight(1);
}

}  // namespace spanwise
