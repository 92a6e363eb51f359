// What the extension keeps for a connection, and the settings and figures that SQL sees of it.
#pragma once

#include <atomic>
#include <duckdb/main/client_context.hpp>
#include <duckdb/main/client_context_state.hpp>
#include <duckdb/main/extension/extension_loader.hpp>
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

  // The running query's, begun on first use with the settings of that moment.
  std::shared_ptr<QueryRun> Run(duckdb::ClientContext& context);

  // Makes the running query the one that spanwise_stats() will describe.
  void MarkAiQuery();

  // Of the last AI query that has ended, or of all of them.
  Stats Figures(bool total);

  void QueryBegin(duckdb::ClientContext& context) override;
  void StatementBegin(duckdb::ClientContext& context) override;
  using ClientContextState::QueryEnd;
  void QueryEnd(duckdb::ClientContext& context) override;

 private:
  // Throws if the query was interrupted or abandoned.
  void CheckWanted(duckdb::ClientContext& context);

  const std::shared_ptr<EnginePool> pool_;
  std::atomic<std::thread::id> client_thread_;
  std::atomic<bool> has_buffer_ = false;
  std::mutex mutex_;
  std::shared_ptr<QueryRun> run_;
  bool is_ai_query_ = false;
  Stats last_;
  Stats total_;
};

// Adds SET spanwise_NAME and spanwise_stats(), and gives every connection its state.
void RegisterConnectionState(duckdb::ExtensionLoader& loader);

}  // namespace spanwise
