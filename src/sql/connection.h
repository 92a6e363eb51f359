// What the extension keeps for a connection, and the settings that SQL sees of it.
#pragma once

#include <atomic>
#include <duckdb/main/client_context.hpp>
#include <duckdb/main/client_context_state.hpp>
#include <duckdb/main/extension/extension_loader.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "engine/tally.h"
#include "sql/query_run.h"

namespace spanwise {

// Safe to share between the threads of a query.
class ConnectionState final : public duckdb::ClientContextState {
 public:
  explicit ConnectionState(std::shared_ptr<EnginePool> pool) : pool_(std::move(pool)) {}

  static ConnectionState& Of(duckdb::ClientContext& context);

  EnginePool& pool() const { return *pool_; }

  // The running query's, begun on first use with the settings of that moment.
  std::shared_ptr<QueryRun> Run(duckdb::ClientContext& context);

  // Makes the running query the one that spanwise_stats() will describe.
  void MarkAiQuery();

  // While this is on, a commit does not end the job, so its stored answers stay.
  void HoldJob(bool hold);

  // Of the last AI query that has ended, or of all of them.
  Stats Figures(bool total);
  std::vector<RowFailure> Failures();

  void QueryBegin(duckdb::ClientContext& context) override;
  void StatementBegin(duckdb::ClientContext& context) override;
  using ClientContextState::QueryEnd;
  void QueryEnd(duckdb::ClientContext& context,
                duckdb::optional_ptr<duckdb::ErrorData> error) override;
  void TransactionCommit(duckdb::MetaTransaction& transaction,
                         duckdb::ClientContext& context) override;
  using ClientContextState::TransactionRollback;
  void TransactionRollback(duckdb::MetaTransaction& transaction,
                           duckdb::ClientContext& context) override;

 private:
  // Throws if the query was interrupted or abandoned.
  void CheckWanted(duckdb::ClientContext& context);
  std::shared_ptr<AnswerStore> StoreFor(duckdb::ClientContext& context,
                                        const QuerySettings& settings);

  const std::shared_ptr<EnginePool> pool_;
  std::atomic<std::thread::id> client_thread_;
  std::atomic<bool> has_buffer_ = false;
  std::mutex mutex_;
  std::shared_ptr<QueryRun> run_;
  bool is_ai_query_ = false;
  Stats last_;
  Stats total_;
  std::vector<RowFailure> failures_;
  // A job, for the answer store, is a transaction: its answers are safe only once that commits.
  // By folder, and by whether they are kept for good.
  std::map<std::pair<std::filesystem::path, bool>, std::shared_ptr<AnswerStore>> stores_;
  bool has_failed_ = false;
  bool holds_job_ = false;
};

Settings CurrentSettings(const duckdb::ClientContext& context);

// Adds SET spanwise_NAME, and gives every connection its state.
void RegisterConnectionState(duckdb::ExtensionLoader& loader);

}  // namespace spanwise
