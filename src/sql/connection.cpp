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

void AddTo(Stats& total, const Stats& query) {
  if (total.model_calls == 0) total.first_token_seconds = total.seconds + query.first_token_seconds;
  total.model_calls += query.model_calls;
  total.requested_tokens += query.requested_tokens;
  total.fresh_tokens += query.fresh_tokens;
  total.regret_tokens += query.regret_tokens;
  total.generated_tokens += query.generated_tokens;
  total.seconds += query.seconds;
  total.load_seconds += query.load_seconds;
  total.speed_of_light_seconds += query.speed_of_light_seconds;
}

duckdb::Value ToValue(const std::variant<int64_t, double>& figure) {
  return std::visit([](auto number) { return duckdb::Value::CreateValue(number); }, figure);
}

struct StatsCall final : duckdb::TableFunctionData {
  bool total = false;
};

struct StatsScan final : duckdb::GlobalTableFunctionState {
  bool done = false;
};

duckdb::unique_ptr<duckdb::FunctionData> BindStats(duckdb::ClientContext& /*context*/,
                                                   duckdb::TableFunctionBindInput& input,
                                                   duckdb::vector<duckdb::LogicalType>& types,
                                                   duckdb::vector<duckdb::Identifier>& names) {
  for (const auto& [name, figure] : Stats().Named()) {
    names.emplace_back(std::string(name));
    types.push_back(ToValue(figure).type());
  }
  auto call = duckdb::make_uniq<StatsCall>();
  const duckdb::Value& total = input.named_parameters.at("total");
  call->total = !total.IsNull() && duckdb::BooleanValue::Get(total);
  return call;
}

duckdb::unique_ptr<duckdb::GlobalTableFunctionState> BeginStats(
    duckdb::ClientContext& /*context*/, duckdb::TableFunctionInitInput& /*input*/) {
  return duckdb::make_uniq<StatsScan>();
}

void ScanStats(duckdb::ClientContext& context, duckdb::TableFunctionInput& input,
               duckdb::DataChunk& output) {
  if (std::exchange(input.global_state->Cast<StatsScan>().done, true)) return;
  const Stats stats =
      ConnectionState::Of(context).Figures(input.bind_data->Cast<StatsCall>().total);
  size_t column = 0;
  for (const auto& [_, figure] : stats.Named()) output.data[column++].Append(ToValue(figure));
  output.SetChildCardinality(1);
}

}  // namespace

ConnectionState& ConnectionState::Of(duckdb::ClientContext& context) {
  return *context.registered_state->Get<ConnectionState>(kStateKey);
}

std::shared_ptr<QueryRun> ConnectionState::Run(duckdb::ClientContext& context) {
  const std::lock_guard lock(mutex_);
  if (!run_) {
    run_ = std::make_shared<QueryRun>(
        pool_, CurrentSettings(context), [this, &context] { CheckWanted(context); },
        context.config.print_progress_bar);
  }
  return run_;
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
  is_ai_query_ = true;
}

Stats ConnectionState::Figures(bool total) {
  const std::lock_guard lock(mutex_);
  return total ? total_ : last_;
}

void ConnectionState::QueryEnd(duckdb::ClientContext& context) {
  // For connections older than the extension, which may be changed on their own thread only.
  UseGrammar(context);
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_ai_query_, false)) {
    last_ = run_ ? run_->Finish() : Stats();
    AddTo(total_, last_);
  }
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

  duckdb::FunctionSignature signature;
  signature.AddKeywordOnly("total", duckdb::LogicalType::BOOLEAN, duckdb::Value::BOOLEAN(false));
  loader.RegisterFunction(
      duckdb::TableFunction("spanwise_stats", signature, ScanStats, BindStats, BeginStats));
}

}  // namespace spanwise
