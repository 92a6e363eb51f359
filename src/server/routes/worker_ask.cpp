// /v1/worker/ask: the calls of a judge that runs elsewhere.
#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "server/routes/worker.h"
#include "span/remote/wire.h"

namespace spanwise {
namespace {

void Require(bool holds, const char* rule) {
  if (!holds) throw Error("The request is malformed: ", rule, ".");
}

void Check(const AnswerForm& form) {
  using Kind = AnswerForm::Kind;
  Require(form.kind >= Kind::kYesOrNo && form.kind <= Kind::kText, "a form has no known kind");
  Require(form.max_tokens > 0 && std::isfinite(form.temperature) && form.temperature >= 0,
          "a form's sampling is out of range");
  if (form.kind != Kind::kLabel && form.kind != Kind::kLabels) return;
  const std::set<std::string_view> labels(form.labels.begin(), form.labels.end());
  Require(!labels.empty() && labels.size() == form.labels.size(), "a form needs distinct labels");
}

}  // namespace

// What one query has sent over one connection, and the documents that it holds here. It ends with
// the connection.
class AskSession {
 public:
  AskSession(const AskRequest& first, Engine& engine, Request& request)
      : name_(first.session),
        tenant_(request.tenant),
        engine_(engine),
        sessions_(request.catalog.sessions()),
        tally_(request.Count(false)),
        caller_(NewLocalCaller(engine, {tally_, first.shares_prefixes, [this] { poll_(); },
                                        tenant_->engine.tenant(), &sessions_})) {
    caller_->Prepare();
    ++sessions_;
  }
  AskSession(const AskSession&) = delete;
  AskSession& operator=(const AskSession&) = delete;
  ~AskSession() { --sessions_; }

  bool GoesOnWith(const AskRequest& ask, const Engine& engine, const Request& request) const {
    return ask.session == name_ && ask.turn == turns_ && &engine == &engine_ &&
           request.tenant == tenant_;
  }

  void Answer(AskRequest ask, Request& request) {
    ++turns_;
    request.tally = tally_;
    request.before = tally_->Snapshot();
    Learn(ask);
    Reporter reporter(request);
    std::vector<WireReply> replies;
    const auto flush = [&] {
      if (!replies.empty()) reporter.Send({{"replies", std::exchange(replies, {})}});
    };
    poll_ = [&] {
      flush();
      reporter.Poll();
    };
    const auto give = [&](std::vector<size_t> call, Caller::Reply reply) {
      replies.emplace_back(std::move(call), reply.score, std::move(reply.text), reply.is_cut);
    };
    const Caller::Parts& parts = known_.parts;
    try {
      if (ask.routine.rows.empty()) {
        caller_->Run(CallsOf(ask), VisitOf(ask),
                     [&](size_t index, Caller::Reply reply) { give({index}, std::move(reply)); });
      } else {
        Require(
            IsWellFormed(ask.routine, parts.heads.size(), parts.tails.size(), parts.askings.size()),
            "its routine is not whole");
        caller_->Follow(ask.routine, parts, VisitOf(ask),
                        [&](const RoutineCall& call, Caller::Reply reply) {
                          give({call.row, call.column, call.prompt}, std::move(reply));
                        });
      }
    } catch (...) {
      flush();
      throw;
    }
    flush();
    reporter.End();
  }

 private:
  struct Known {
    std::deque<Caller::Head> heads;
    std::deque<std::vector<Token>> tails;
    std::deque<std::string> documents;
    std::deque<Asking> askings;
    // Points into those.
    Caller::Parts parts;
    size_t size = 0;
  };

  void Learn(AskRequest& ask) {
    if (ask.forgets) {
      known_ = {};
      caller_->Forget();
    }
    Caller::Parts& parts = known_.parts;
    for (Caller::Head& head : ask.heads) {
      known_.size += 1 + head.tokens.size();
      parts.heads.push_back(&known_.heads.emplace_back(std::move(head)));
    }
    for (std::vector<Token>& tail : ask.tails) {
      known_.size += 1 + tail.size();
      parts.tails.push_back(&known_.tails.emplace_back(std::move(tail)));
    }
    parts.documents.resize(parts.heads.size());
    for (auto& [head, text] : ask.documents) {
      Require(head < parts.heads.size(), "a document has no head");
      known_.size += 1 + text.size();
      parts.documents[head] = known_.documents.emplace_back(std::move(text));
    }
    Require(known_.size <= kMostSessionSize && ask.visits.size() <= kMostVisits &&
                known_.askings.size() + ask.forms.size() <= kMostSessionForms,
            "its session is too large");
    for (AnswerForm& form : ask.forms) {
      Check(form);
      parts.askings.push_back(&known_.askings.emplace_back(AskingIn(engine_, std::move(form))));
    }
  }

  std::vector<Caller::Call> CallsOf(const AskRequest& ask) const {
    std::vector<Caller::Call> calls;
    for (std::span rest(ask.calls); rest.size() >= kCallNumbers;
         rest = rest.subspan(kCallNumbers)) {
      Require(rest[0] < known_.heads.size() && rest[1] < known_.tails.size() &&
                  rest[2] < known_.askings.size(),
              "a call names what was not sent");
      calls.push_back({&known_.heads[rest[0]], &known_.tails[rest[1]], &known_.askings[rest[2]],
                       known_.parts.documents[rest[0]], rest[3]});
    }
    return calls;
  }

  // A new visit takes over from one that has ended, so that what they have in common stays held.
  Visit* VisitOf(const AskRequest& ask) {
    for (auto next = visits_.begin(); next != visits_.end();) {
      if (std::ranges::count(ask.visits, next->first) > 0) {
        ++next;
        continue;
      }
      auto ended = visits_.extract(next++);
      ended.mapped().MoveOn();
      ended.key() = ask.visit;
      if (std::ranges::count(ask.visits, ask.visit) > 0) visits_.insert(std::move(ended));
    }
    return std::ranges::count(ask.visits, ask.visit) > 0 ? &visits_[ask.visit] : nullptr;
  }

  const uint64_t name_;
  Tenant* const tenant_;
  Engine& engine_;
  std::atomic<int>& sessions_;
  const std::shared_ptr<Tally> tally_;
  // Of the request under way.
  Poll poll_ = NeverStop;
  const std::unique_ptr<Caller> caller_;
  uint64_t turns_ = 0;
  Known known_;
  std::map<uint64_t, Visit> visits_;
};

void AnswerQuestions(Request& request) {
  // A request that fails leaves no session.
  std::shared_ptr<AskSession> session = std::move(request.session);
  const Json body = Body(request.body).json;
  CheckVersion(body);
  Engine& engine = EngineOf(request, body.at("model"), body.at("identity"));
  auto ask = body.at("ask").get<AskRequest>();
  if (ask.turn == 0) session = std::make_shared<AskSession>(ask, engine, request);
  if (!session || !session->GoesOnWith(ask, engine, request))
    throw Refusal(Status::kConflict, "The session is not this connection's.");
  session->Answer(std::move(ask), request);
  request.session = std::move(session);
}

}  // namespace spanwise
