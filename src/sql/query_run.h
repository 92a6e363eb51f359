#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/tally.h"
#include "span/judge.h"
#include "sql/engine_pool.h"
#include "sql/progress_bar.h"

namespace spanwise {

// What the AI calls of one running query share: its settings, engines, figures and progress.
// Knows nothing of DuckDB. Safe to share between threads. Any call may throw Host::Interrupted.
class QueryRun {
 public:
  // `check` throws once the query should stop.
  QueryRun(std::shared_ptr<EnginePool> pool, Settings settings, Poll check, bool show_progress);

  // The engine of `model`, or of the setting if that is empty. Neither fetches nor loads weights.
  const Engine& Open(const std::string& model);

  // The score of each question.
  std::vector<double> Score(const std::string& model, std::span<const Question> questions);

  ProgressBar& progress() { return progress_; }

  // Stops the clock.
  Stats Finish();

 private:
  struct Model {
    Settings settings;
    std::filesystem::path folder;
    std::shared_ptr<Engine> engine;
    bool loaded = false;
  };

  Engine& Prepare(const std::string& name, bool with_weights);
  void Check() const;
  void CheckAndDraw();

  const std::shared_ptr<EnginePool> pool_;
  const Settings settings_;
  const Poll check_;
  const std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  ProgressBar progress_;
  std::timed_mutex preparing_;
  std::map<std::string, Model> models_;
};

}  // namespace spanwise
