#include "sql/query_run.h"

#include <chrono>
#include <utility>

#include "base/error.h"
#include "sql/host.h"

namespace spanwise {
namespace {

const Host* FindHost() { return SpanwiseHost != nullptr ? SpanwiseHost() : nullptr; }

}  // namespace

QueryRun::QueryRun(std::shared_ptr<EnginePool> pool, Settings settings, Poll check,
                   bool show_progress)
    : pool_(std::move(pool)),
      settings_(std::move(settings)),
      check_(std::move(check)),
      progress_(show_progress) {}

void QueryRun::Check() const {
  if (const Host* host = FindHost()) host->CheckSignals();
  check_();
}

void QueryRun::CheckAndDraw() {
  Check();
  progress_.Draw(*tally_);
}

Engine& QueryRun::Prepare(const std::string& name, bool with_weights) {
  // A download draws its own bar.
  const Poll poll = [this] { Check(); };
  const Host* host = FindHost();
  const auto lock = LockPolling(preparing_, poll);
  Model& model = models_[name.empty() ? settings_.model : name];
  if (model.engine && (model.loaded || !with_weights)) return *model.engine;

  const auto start = std::chrono::steady_clock::now();
  if (!model.engine) {
    model.settings = settings_;
    if (!name.empty()) model.settings.Set("model", name);
    const std::string& wanted = model.settings.model;
    model.folder = host ? host->FindModel(wanted, poll) : std::filesystem::absolute(wanted);
    model.engine = pool_->Open(model.settings, model.folder, poll);
  }
  if (with_weights) {
    if (host) host->FetchWeights(model.settings.model, model.folder, poll);
    pool_->MakeRoomFor(*model.engine, poll);
    model.engine->Load([this] { CheckAndDraw(); });
    model.loaded = true;
  }
  tally_->AddLoad(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return *model.engine;
}

const Engine& QueryRun::Open(const std::string& model) { return Prepare(model, false); }

std::vector<double> QueryRun::Score(const std::string& model, std::span<const Question> questions) {
  std::vector<double> scores(questions.size());
  if (questions.empty()) return scores;
  ScoreQuestions(
      Prepare(model, true), questions, tally_, [this] { CheckAndDraw(); },
      [&](size_t index, double score) {
        scores[index] = score;
        progress_.AddDone(1);
      });
  return scores;
}

Stats QueryRun::Finish() {
  tally_->Finish();
  return tally_->Snapshot();
}

}  // namespace spanwise
