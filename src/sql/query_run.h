#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/tally.h"
#include "span/embeddings.h"
#include "span/judge.h"
#include "sql/engine_pool.h"
#include "sql/progress_bar.h"

namespace spanwise {

// What the AI calls of one running query share: its settings, engines, answers, figures and
// progress. Knows nothing of DuckDB. Safe to share between threads. Any call may throw
// Host::Interrupted.
class QueryRun {
 public:
  static constexpr size_t kListedFailures = 2000;

  // Thrown for a row that would fail the query, if the call's visit may postpone.
  struct Postponed : std::exception {};

  struct Setup {
    std::shared_ptr<EnginePool> pool;
    Settings settings;
    // Throws once the query should stop.
    Poll check;
    // May give null.
    std::function<std::shared_ptr<AnswerStore>(const QuerySettings&)> open_store;
    bool show_progress = false;
  };
  // Of one call. What is empty stands for the setting.
  struct Options {
    const std::string& model;
    std::optional<OnError> on_error;
    // With none, the questions count as rows of progress and their answers are saved at once.
    Visit* visit = nullptr;
    // Whether a question that cannot be answered just has no answer, and is no failure.
    bool is_trial = false;
  };

  explicit QueryRun(Setup setup);

  const Settings& settings() const { return setup_.settings; }
  const Tally& tally() const { return *tally_; }
  ProgressBar& progress() { return progress_; }

  // Gives each of these models an equal part of kv_memory. It must come before any is opened.
  void ShareMemory(std::span<const std::string> models);

  // The engine of `model`, or of the setting if that is empty. Neither fetches nor loads weights.
  Engine& Open(const std::string& model);

  // The text that the model would be shown.
  std::string Show(const Question& question, const Options& options);

  // The score of each question. None for one that failed, where `on_error` allows that.
  std::vector<std::optional<double>> Score(std::span<const Question> questions,
                                           const Options& options);

  // The same, for answers that are texts.
  std::vector<std::optional<std::string>> Answer(std::span<const Question> questions,
                                                 const Options& options);

  // Lends the model's judge. `use` may not ask through this meanwhile.
  void WithJudge(const std::string& model, const std::function<void(Judge&)>& use);

  // Fails one row. Returns only if `on_error` allows that.
  void Fail(const RowFailure& failure, const Options& options);

  // As in Embeddings. An empty model is the setting embedding_model.
  std::vector<float> Embed(std::span<const std::string_view> texts, const Options& options);
  std::vector<double> Cosines(std::span<const std::string_view> pairs, const Options& options);

  // Writes the answers that are not on disk yet.
  void Save();

  // Throws if the query should stop, and draws the progress bar.
  void Check();

  // Whether the query was stopped, or a call ended it with an error.
  bool failed() const { return failed_; }
  // These two are for when the query has ended. Finish stops the clock.
  const std::vector<RowFailure>& failures() const { return failures_; }
  Stats Finish();

 private:
  struct Model {
    std::filesystem::path folder;
    std::shared_ptr<Engine> engine;
    std::unique_ptr<Judge> judge;
  };

  Model& Prepare(const std::string& name, bool with_judge);
  template <class Action>
  auto OneAtATime(const Action& action);
  Judge::Batch BatchOf(std::span<const Question> questions, const Options& options);
  Embeddings& EmbeddingsOf(const std::string& name);
  void List(const RowFailure& failure);
  void CheckQuietly();
  OnError OnErrorOf(const Options& options) const;
  void NoteFailure(const RowFailure& failure, OnError on_error);

  const Setup setup_;
  const std::shared_ptr<Tally> tally_;
  ProgressBar progress_;
  std::atomic<bool> failed_ = false;
  // One batch is asked at a time, so that equal calls on two threads run once.
  std::timed_mutex asking_;
  std::shared_ptr<AnswerStore> store_;
  std::vector<RowFailure> failures_;
  std::timed_mutex preparing_;
  std::map<std::string, Model> models_;
  int kv_sharers_ = 1;
  std::vector<std::shared_ptr<Embedder>> embedders_;
  std::map<std::string, Embeddings> embeddings_;
};

// Of the vectors of the embedding model `name`. Loads no weights.
int EmbeddingWidth(EnginePool& pool, const Settings& settings, const std::string& name);

}  // namespace spanwise
