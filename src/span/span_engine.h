// Where span queries are run.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/models.h"
#include "engine/tally.h"
#include "span/plan.h"
#include "span/result.h"
#include "span/retrieval/retriever.h"
#include "span/run/cast.h"

namespace spanwise {

// The models and corpora that queries use, with their caches. Safe to share between threads.
class SpanEngine {
 public:
  explicit SpanEngine(Settings settings, Models::Finder finder = {})
      : SpanEngine(std::make_shared<Models>(std::move(settings), std::move(finder)), 0) {}
  // One of several that share models, and nothing that their queries leave in a cache.
  SpanEngine(std::shared_ptr<Models> models, uint64_t tenant)
      : models_(std::move(models)),
        tenant_(tenant),
        tokens_(models_->settings().is_shared ? kServerTexts : SIZE_MAX) {}

  Models& models() { return *models_; }
  uint64_t tenant() const { return tenant_; }
  TokenCache& tokens() { return tokens_; }
  Retriever& retriever() { return retriever_; }

 private:
  // Most texts that a server sees never come again.
  static constexpr size_t kServerTexts = 1024;

  const std::shared_ptr<Models> models_;
  const uint64_t tenant_;
  TokenCache tokens_;
  Retriever retriever_{*models_};
};

// What a caller follows a run by. The functions are called on its own thread.
struct SpanWatch {
  // Counts the work. Its clock is left running.
  std::shared_ptr<Tally> tally = std::make_shared<Tally>();
  Poll poll = NeverStop;
  // For Run: takes the result's text, a piece at a time.
  std::function<void(std::string_view)> on_text;
  // The same, with no blank lines: takes the number of an outermost call, and a piece of its text.
  std::function<void(size_t, std::string_view)> on_piece;
};

// A query that is run with values for its parameters, if it has any. A run throws an Error that
// names the node, and refuses whatever it can before the weights load. Its const calls are safe to
// share between threads.
class PreparedQuery {
 public:
  // Checks and optimizes the query, and needs no model. `engine` must outlive this, and gives the
  // settings if there are none.
  PreparedQuery(SpanEngine& engine, SpanNode query,
                const std::optional<QuerySettings>& settings = {});
  PreparedQuery(const PreparedQuery&) = delete;
  PreparedQuery& operator=(const PreparedQuery&) = delete;

  const QuerySettings& settings() const { return cast_.settings(); }
  // Their names, in the order written.
  const std::vector<std::string>& parameters() const { return parameters_; }
  // What one run does, before it has values.
  const SpanPlan& shape() const { return plan_.shape(); }

  // Tokenizes and computes the parts that no value changes, and holds their KV while this lives.
  // Does nothing where the models are on servers.
  void Prefill(const SpanWatch& watch = {});
  // Leaves that KV to the cache.
  void LetGo() { held_.clear(); }

  SpanResult Run(const SpanValues& values = {}, const SpanWatch& watch = {}) const;

  // Runs rows that share spans together, and returns the results in the order of the rows. Follows
  // `on_error`, and `store_answers` for the rows that draw no seed. A row that lacks a value
  // is null: it costs no call, and its result is an error.
  std::vector<SpanResult> RunMany(std::span<const SpanValues> rows,
                                  const SpanWatch& watch = {}) const;

  // Draws the tree before and after it is optimized. Values may be missing. Loads no language
  // model.
  std::string Explain(const SpanValues& values = {}, const SpanWatch& watch = {}) const;

 private:
  void CheckValues(const SpanValues& values, bool needs_all) const;
  PlanInputs InputsFor(const SpanValues& values, Retriever::Visit& visit) const;

  SpanEngine& engine_;
  const SpanNode query_;
  std::vector<std::string> parameters_;
  // Each run has a copy.
  Cast cast_;
  const PreparedPlan plan_;
  std::vector<Context> held_;
};

}  // namespace spanwise
