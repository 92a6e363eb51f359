#include "sql/query_run.h"

#include <set>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "sql/host.h"

namespace spanwise {
namespace {

const Host* FindHost() { return SpanwiseHost != nullptr ? SpanwiseHost() : nullptr; }

std::filesystem::path FindEmbedder(const std::string& name, const Poll& poll) {
  const Host* host = FindHost();
  return host ? host->FindEmbedder(name, poll) : std::filesystem::absolute(name);
}

}  // namespace

QueryRun::QueryRun(Setup setup)
    : setup_(std::move(setup)),
      tally_(std::make_shared<Tally>(settings().query.token_budget)),
      progress_(setup_.show_progress) {}

void QueryRun::CheckQuietly() {
  // Asking Python takes its lock, which another of its threads may hold for milliseconds.
  thread_local Stopwatch since_signals;
  try {
    setup_.check();
    if (const Host* host = FindHost(); host && since_signals.Seconds() > 0.05) {
      host->CheckSignals();
      since_signals = {};
    }
  } catch (...) {
    failed_ = true;
    throw;
  }
}

void QueryRun::Check() {
  CheckQuietly();
  progress_.Draw(*tally_);
}

QueryRun::Model& QueryRun::Prepare(const std::string& name, bool with_judge) {
  // A download draws its own bar.
  const Poll poll = [this] { CheckQuietly(); };
  const Host* host = FindHost();
  const auto lock = LockPolling(preparing_, poll);
  const std::string& wanted = name.empty() ? settings().model : name;
  Model& model = models_[wanted];
  if (model.engine && (model.judge || !with_judge)) return model;

  const Stopwatch watch;
  if (!model.engine) {
    Settings changed = settings();
    changed.model = wanted;
    changed.kv_sharers = kv_sharers_;
    if (changed.endpoints.empty()) {
      model.folder = host ? host->FindModel(wanted, poll) : std::filesystem::absolute(wanted);
      model.engine = setup_.pool->Open(changed, model.folder, poll);
    } else {
      model.engine = setup_.pool->OpenRemote(changed, poll);
    }
  }
  if (with_judge && !store_) store_ = setup_.open_store(settings().query);
  if (with_judge && model.engine->fleet() == nullptr) {
    if (host) host->FetchWeights(wanted, model.folder, poll);
    setup_.pool->MakeRoomFor(*model.engine, poll);
  }
  tally_->AddLoad(watch.Seconds());
  if (with_judge) {
    model.judge = std::make_unique<Judge>(
        *model.engine,
        Judge::Setup{tally_, store_.get(), settings().query.rewrites, [this] { Check(); }});
  }
  return model;
}

void QueryRun::ShareMemory(std::span<const std::string> models) {
  std::set<std::string> names;
  for (const std::string& name : models) names.insert(name.empty() ? settings().model : name);
  const auto lock = LockPolling(preparing_, [this] { CheckQuietly(); });
  kv_sharers_ = std::max(kv_sharers_, static_cast<int>(names.size()));
}

Embeddings& QueryRun::EmbeddingsOf(const std::string& name) {
  const std::string& wanted = name.empty() ? settings().embedding_model : name;
  if (const auto found = embeddings_.find(wanted); found != embeddings_.end()) return found->second;
  const Poll poll = [this] { CheckQuietly(); };
  const Stopwatch watch;
  Embedder& embedder = *embedders_.emplace_back(
      settings().endpoints.empty()
          ? setup_.pool->OpenEmbedder(settings(), FindEmbedder(wanted, poll), poll)
          : setup_.pool->OpenRemoteEmbedder(settings(), wanted, poll));
  if (!store_) store_ = setup_.open_store(settings().query);
  tally_->AddLoad(watch.Seconds());
  return embeddings_.try_emplace(wanted, embedder, store_.get(), *tally_, [this] { Check(); })
      .first->second;
}

Engine& QueryRun::Open(const std::string& model) { return *Prepare(model, false).engine; }

OnError QueryRun::OnErrorOf(const Options& options) const {
  return options.on_error.value_or(settings().query.on_error);
}

std::string QueryRun::Show(const Question& question, const Options& options) {
  const Engine& engine = Open(options.model);
  if (OnErrorOf(options) != OnError::kTruncate) return LayOut(engine, question).text;
  return LayOut(engine, Truncate(engine, question, [this] { CheckQuietly(); })).text;
}

void QueryRun::List(const RowFailure& failure) {
  if (failures_.size() < kListedFailures) failures_.push_back(failure);
}

void QueryRun::NoteFailure(const RowFailure& failure, OnError on_error) {
  tally_->AddFailedRow();
  List(failure);
  if (on_error == OnError::kNull) return;
  const Stats stats = tally_->Snapshot();
  const int64_t saved = store_ && !failure.was_read ? stats.model_calls + stats.stored_answers : 0;
  throw Error("The model cannot ", failure.was_read ? "answer for" : "read",
              " the row that begins ", Excerpt(failure.document), ": ", failure.cause, ". ",
              saved > 0 ? "The answers so far (" + FormatCount(saved) + ") are saved. " : "",
              "To go on, SET spanwise_on_error = 'null'",
              on_error == OnError::kFail && failure.can_be_cut ? " or 'truncate'." : ".");
}

template <class Action>
auto QueryRun::OneAtATime(const Action& action) {
  const auto lock = LockPolling(asking_, [this] { CheckQuietly(); });
  try {
    return action();
  } catch (const Postponed&) {
    throw;
  } catch (...) {
    failed_ = true;
    throw;
  }
}

Judge::Batch QueryRun::BatchOf(std::span<const Question> questions, const Options& options) {
  const OnError on_error = OnErrorOf(options);
  Judge::Batch batch = {questions, on_error == OnError::kTruncate};
  const bool counts = options.visit == nullptr || !options.visit->is_rehearsal;
  batch.failed = [this, on_error, counts, &options](const RowFailure& failure) {
    if (options.is_trial || (on_error == OnError::kNull && !counts)) return;
    if (on_error != OnError::kNull && options.visit && options.visit->may_postpone)
      throw Postponed();
    NoteFailure(failure, on_error);
  };
  batch.cut = [this, counts](const RowFailure& failure) {
    if (!counts) return;
    tally_->AddCutAnswer();
    List(failure);
  };
  batch.visit = options.visit;
  if (!options.visit) batch.answered = [this](size_t count) { progress_.AddDone(int64_t(count)); };
  return batch;
}

std::vector<std::optional<double>> QueryRun::Score(std::span<const Question> questions,
                                                   const Options& options) {
  if (questions.empty()) return {};
  return OneAtATime([&] {
    auto scores = Prepare(options.model, true).judge->Score(BatchOf(questions, options));
    if (store_ && !options.visit) store_->Flush();
    return scores;
  });
}

std::vector<std::optional<std::string>> QueryRun::Answer(std::span<const Question> questions,
                                                         const Options& options) {
  if (questions.empty()) return {};
  return OneAtATime([&] {
    auto answers = Prepare(options.model, true).judge->Answer(BatchOf(questions, options));
    if (store_ && !options.visit) store_->Flush();
    return answers;
  });
}

void QueryRun::WithJudge(const std::string& model, const std::function<void(Judge&)>& use) {
  OneAtATime([&] { use(*Prepare(model, true).judge); });
}

void QueryRun::Fail(const RowFailure& failure, const Options& options) {
  OneAtATime([&] { BatchOf({}, options).failed(failure); });
}

std::vector<float> QueryRun::Embed(std::span<const std::string_view> texts,
                                   const Options& options) {
  if (texts.empty()) return {};
  const bool truncate = OnErrorOf(options) == OnError::kTruncate;
  return OneAtATime([&] { return EmbeddingsOf(options.model).Of(texts, truncate); });
}

std::vector<double> QueryRun::Cosines(std::span<const std::string_view> pairs,
                                      const Options& options) {
  if (pairs.empty()) return {};
  const bool truncate = OnErrorOf(options) == OnError::kTruncate;
  return OneAtATime([&] { return EmbeddingsOf(options.model).Cosines(pairs, truncate); });
}

void QueryRun::Save() {
  const auto lock = LockPolling(asking_, [this] { CheckQuietly(); });
  if (store_) store_->Flush();
}

Stats QueryRun::Finish() {
  tally_->Finish();
  return tally_->Snapshot();
}

int EmbeddingWidth(EnginePool& pool, const Settings& settings, const std::string& name) {
  if (settings.endpoints.empty()) return ReadEncoderConfig(FindEmbedder(name, NeverStop)).width;
  const Poll poll = [] {
    if (const Host* host = FindHost()) host->CheckSignals();
  };
  return pool.OpenRemoteEmbedder(settings, name, poll)->width();
}

}  // namespace spanwise
