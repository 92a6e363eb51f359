#include "sql/connection.h"

#include <duckdb/execution/executor.hpp>
#include <duckdb/main/config.hpp>
#include <duckdb/main/connection_manager.hpp>
#include <duckdb/planner/extension_callback.hpp>
#include <string>
#include <utility>

#include "sql/errors.h"
#include "sql/grammar.h"

namespace spanwise {
namespace {

constexpr const char* kStateKey = "spanwise";

duckdb::Identifier OptionName(const SettingInfo& setting) {
  return duckdb::Identifier("spanwise_" + std::string(setting.name));
}

class SettingCheck final : public duckdb::ExtensionOptionInfo {
 public:
  explicit SettingCheck(std::string_view name) : name_(name) {}

  void OnSet(duckdb::ClientContext& /*context*/, duckdb::SetScope /*scope*/, duckdb::Value& value,
             bool /*is_reset*/) const override {
    Translating<duckdb::InvalidInputException>([&] {
      if (value.IsNull()) throw Error("The setting ", name_, " cannot be NULL. Use RESET.");
      Settings settings;
      settings.Set(name_, duckdb::StringValue::Get(value));
      value = settings.Get(name_);
    });
  }

 private:
  const std::string_view name_;
};

// Owns the engines, so they go when the database closes.
class ConnectionWatcher final : public duckdb::ExtensionCallback {
 public:
  void AddState(duckdb::ClientContext& context) const {
    context.registered_state->GetOrCreate<ConnectionState>(kStateKey, pool_);
  }

  void OnConnectionOpened(duckdb::ClientContext& context) override {
    AddState(context);
    UseGrammar(context);
  }

 private:
  const std::shared_ptr<EnginePool> pool_ = std::make_shared<EnginePool>();
};

}  // namespace

Settings CurrentSettings(const duckdb::ClientContext& context) {
  Settings settings;
  for (const SettingInfo& setting : AllSettings()) {
    duckdb::Value value;
    if (context.TryGetCurrentSetting(OptionName(setting), value)) {
      settings.Set(setting.name, value.ToString());
    }
  }
  return settings;
}

ConnectionState& ConnectionState::Of(duckdb::ClientContext& context) {
  return *context.registered_state->Get<ConnectionState>(kStateKey);
}

std::shared_ptr<QueryRun> ConnectionState::Run(duckdb::ClientContext& context) {
  const std::lock_guard lock(mutex_);
  if (!run_) {
    run_ = std::make_shared<QueryRun>(QueryRun::Setup{
        pool_, CurrentSettings(context), [this, &context] { CheckWanted(context); },
        [this, &context](const QuerySettings& settings) { return StoreFor(context, settings); },
        context.config.print_progress_bar});
  }
  return run_;
}

std::shared_ptr<AnswerStore> ConnectionState::StoreFor(duckdb::ClientContext& context,
                                                       const QuerySettings& settings) {
  if (settings.store_answers == StoreAnswers::kNone) return nullptr;
  const std::pair key(settings.CacheFolder(), settings.store_answers == StoreAnswers::kAll);
  const std::lock_guard lock(mutex_);
  std::shared_ptr<AnswerStore>& store = stores_[key];
  if (!store) {
    store = std::make_shared<AnswerStore>(key.first, key.second,
                                          [&context] { context.BlockingInterruptCheck(); });
  }
  return store;
}

void ConnectionState::HoldJob(bool hold) {
  const std::lock_guard lock(mutex_);
  holds_job_ = hold;
}

void ConnectionState::TransactionCommit(duckdb::MetaTransaction& /*transaction*/,
                                        duckdb::ClientContext& /*context*/) {
  const std::lock_guard lock(mutex_);
  if (holds_job_) return;
  const bool failed = std::exchange(has_failed_, false) || (run_ && run_->failed());
  for (const auto& [_, store] : std::exchange(stores_, {})) {
    try {
      if (store && !failed) store->Succeed();
    } catch (const std::exception&) {
      // The query is done. What could not be dropped now goes in a week.
    }
  }
}

void ConnectionState::TransactionRollback(duckdb::MetaTransaction& /*transaction*/,
                                          duckdb::ClientContext& /*context*/) {
  const std::lock_guard lock(mutex_);
  stores_.clear();
  has_failed_ = false;
}

// A client that abandons a query, as Python does at Ctrl-C, does not interrupt it: DuckDB drops the
// result's buffer and waits for the tasks. Only a task, never the client's own thread, can see
// that.
void ConnectionState::CheckWanted(duckdb::ClientContext& context) {
  context.BlockingInterruptCheck();
  const std::thread::id client = client_thread_;
  if (client == std::thread::id() || client == std::this_thread::get_id()) return;
  if (context.GetExecutor().GetResultBuffer()) {
    has_buffer_ = true;
  } else if (has_buffer_) {
    throw duckdb::InterruptException();
  }
}

void ConnectionState::QueryBegin(duckdb::ClientContext& /*context*/) {
  client_thread_ = std::this_thread::get_id();
}

void ConnectionState::StatementBegin(duckdb::ClientContext& /*context*/) { has_buffer_ = false; }

void ConnectionState::MarkAiQuery() {
  const std::lock_guard lock(mutex_);
  if (client_thread_ != std::thread::id()) is_ai_query_ = true;
}

Stats ConnectionState::Figures(bool total) {
  const std::lock_guard lock(mutex_);
  return total ? total_ : last_;
}

std::vector<RowFailure> ConnectionState::Failures() {
  const std::lock_guard lock(mutex_);
  return failures_;
}

void ConnectionState::QueryEnd(duckdb::ClientContext& context,
                               duckdb::optional_ptr<duckdb::ErrorData> error) {
  // For connections older than the extension, which may be changed on their own thread only.
  UseGrammar(context);
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_ai_query_, false)) {
    last_ = run_ ? run_->Finish() : Stats();
    failures_ = run_ ? run_->failures() : std::vector<RowFailure>();
    total_.Add(last_);
  }
  if (run_ && !stores_.empty() && (error || run_->failed())) has_failed_ = true;
  run_.reset();
  client_thread_ = std::thread::id();
}

void RegisterConnectionState(duckdb::ExtensionLoader& loader) {
  duckdb::DatabaseInstance& database = loader.GetDatabaseInstance();
  duckdb::DBConfig& config = duckdb::DBConfig::GetConfig(database);
  for (const SettingInfo& setting : AllSettings()) {
    duckdb::ExtensionOption option(std::string(setting.meaning), duckdb::LogicalType::VARCHAR,
                                   nullptr, setting.get(Settings()), duckdb::SetScope::SESSION,
                                   false, false);
    option.info = duckdb::make_shared_ptr<SettingCheck>(setting.name);
    config.AddExtensionOption(OptionName(setting), std::move(option));
  }

  const auto watcher = duckdb::make_shared_ptr<ConnectionWatcher>();
  duckdb::ExtensionCallback::Register(config, watcher);
  for (const auto& context : duckdb::ConnectionManager::Get(database).GetConnectionList()) {
    watcher->AddState(*context);
  }
}

}  // namespace spanwise
