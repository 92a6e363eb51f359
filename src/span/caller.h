// Where a judge's calls are computed: on an engine, or on the servers that stand for one.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "base/hash.h"
#include "base/poll.h"
#include "engine/engine.h"
#include "engine/tally.h"
#include "span/asking.h"
#include "span/routine/routine.h"

namespace spanwise {

// The most tokens that the documents in hand may take. The rest of KV memory is for their
// questions.
int64_t GroupTokens(const Engine& engine, int pages);

// Keeps some documents' KV in memory from one batch of questions to the next, as many as leave room
// for those questions.
class Visit {
 public:
  // Lets the documents go. What the next ones have in common with them is still kept.
  void MoveOn();

  // Whether the caller would rather try other predicates first than fail on a row.
  bool may_postpone = false;
  // Whether these rows will come again, and be counted then.
  bool is_rehearsal = false;

 private:
  friend class LocalCaller;
  friend class RemoteCaller;
  using Prompts = std::unordered_map<Digest, Context, Digest::Hash>;
  // For each document its latest whole prompt, since the next question may open as that one did.
  Prompts held_;
  int64_t held_tokens_ = 0;
  Prompts leaving_;
  // Lives for as long as servers should hold the documents.
  std::shared_ptr<char> round_;
};

// For one thread at a time.
class Caller {
 public:
  // A prompt up to the end of its document.
  struct Head {
    Digest key;
    // Of what stands around the document, and its tokens if it has a brief before the document.
    Digest frame;
    size_t brief_tokens = 0;
    std::vector<Token> tokens;
  };
  struct Call {
    const Head* head = nullptr;
    const std::vector<Token>* tail = nullptr;
    const Asking* asking = nullptr;
    std::string_view document;
    // Of the query. With the prompt, it makes a sample's.
    uint64_t seed = 0;
  };
  // A score, or where the asking has a task, a text.
  struct Reply {
    double score = 0;
    std::string text;
    bool is_cut = false;

    // The score, or the number of the one label. None for any other answer.
    std::optional<double> NumberFor(const Asking& asking) const;
  };
  using Take = std::function<void(size_t call, Reply)>;

  // What the numbers of a routine stand for. A head that no row has may be null.
  struct Parts {
    std::vector<const Head*> heads;
    std::vector<std::string_view> documents;
    std::vector<const std::vector<Token>*> tails;
    std::vector<const Asking*> askings;

    Call CallOf(const Routine& routine, const RoutineCall& call) const;
  };
  using TakeFollowed = std::function<void(const RoutineCall&, Reply)>;

  struct Setup {
    std::shared_ptr<Tally> tally;
    bool shares_prefixes = true;
    Poll poll = NeverStop;
    uint64_t tenant = 0;
    // How many callers share what may be held, if not just this one.
    const std::atomic<int>* holders = nullptr;
  };

  virtual ~Caller() = default;

  // Loads the weights if need be, and returns the KV pages.
  virtual int Prepare() = 0;
  // The calls must fit, and are best in the order of their tokens. `visit` may be null. Replies
  // that arrived before an exception are given first.
  virtual void Run(std::span<const Call> calls, Visit* visit, const Take& take) = 0;
  // The same for the calls that a routine's rows turn out to need, each distinct one once. Returns
  // false if some were left undone, because a server failed or was busy.
  virtual bool Follow(const Routine& routine, const Parts& parts, Visit* visit,
                      const TakeFollowed& take) = 0;
  // Until this is called, heads and tails must stay where they are.
  virtual void Forget() = 0;
};

// The order of calls' tokens, in which prompts that begin alike are neighbours.
template <class Call>
bool ComesBefore(const Call& a, const Call& b) {
  if (a.head == b.head) return *a.tail < *b.tail;
  return std::tie(a.head->tokens, a.head->key.low) < std::tie(b.head->tokens, b.head->key.low);
}

// `engine` must outlive the result.
std::unique_ptr<Caller> NewLocalCaller(Engine& engine, Caller::Setup setup);
std::unique_ptr<Caller> NewRemoteCaller(Engine& engine, Caller::Setup setup);

}  // namespace spanwise
