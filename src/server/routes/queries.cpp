// The routes of span queries.
#include <algorithm>
#include <array>
#include <utility>

#include "server/metrics.h"
#include "server/routes/routes.h"
#include "span/remote/spread.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

using Kind = SpanNode::Kind;

// The others are the operator's.
constexpr std::array<std::string_view, 6> kQuerySettings = {"plus_attention",  "on_error",
                                                            "token_budget",    "disabled_rewrites",
                                                            "explain_machine", "dollars_per_hour"};

// About what a node of a plan takes in memory, and a label of a result.
constexpr int64_t kNodeBytes = 500;
constexpr int64_t kLabelBytes = 100;
// What the plans and results of one request's rows may take.
constexpr int64_t kMostRowBytes = 200'000'000;

void CheckRowCount(const SpanPlan& plan, size_t rows) {
  int64_t bytes = plan.nodes * kNodeBytes;
  for (const SpanPlan::Call& call : plan.calls) {
    for (const std::string& label : call.node->labels) bytes += kLabelBytes + 3 * std::ssize(label);
  }
  if (rows * bytes <= kMostRowBytes) return;
  throw Refusal(
      Status::kTooLarge,
      "This query takes at most " + FormatCount(kMostRowBytes / bytes) + " rows in one request.",
      "too_many_rows", "rows");
}

// Returns the model of the first node that has one.
std::string CheckNames(const SpanNode& node, const Catalog& catalog) {
  std::string model;
  if (node.kind == Kind::kRetrieve) catalog.FindCorpus(node.text);
  if (node.kind == Kind::kAugment) catalog.FindEmbeddingModel(node.options.model);
  if (node.kind == Kind::kGenerate || node.kind == Kind::kMap || node.kind == Kind::kChoose)
    model = catalog.FindModel(node.options.model).description.name;
  for (const SpanNode& child : node.children) {
    const std::string inner = CheckNames(child, catalog);
    if (model.empty()) model = inner;
  }
  return model;
}

SpanValues ValuesOf(Fields& object) {
  SpanValues values;
  for (const auto& [name, _] : object.json().get_ref<const Json::object_t&>()) {
    if (std::optional<std::string> text = object.Text(name)) values[name] = std::move(*text);
  }
  return values;
}

// A request's body: a query alone, or an object that has or names one.
class Envelope {
 public:
  explicit Envelope(const Request& request) : request_(request), text_(request.body) {
    const size_t first = text_.find_first_not_of(" \t\r\n");
    if (first == text_.npos || text_[first] != '{') return;
    const Outline outline = CheckBody(text_, {"query"});
    if (!outline.keys.contains("query") && !outline.keys.contains("prepared")) return;
    json_ = Json::parse(std::exchange(text_, outline.written));
    const Json* query = fields.Take("query");
    if (query != nullptr && query->is_string()) text_ = query->get_ref<const std::string&>();
    if (query != nullptr && !query->is_string() && !query->is_object())
      fields.Refuse("query", "must be an object, or a query's text");
  }

  std::pair<Statement, std::shared_ptr<PreparedQuery>> Prepare() {
    if (!json_.empty()) fields.Need("query");
    Settings settings = request_.catalog.options().settings;
    if (std::optional<Fields> given = fields.Object("settings")) {
      for (const auto& [name, value] : ValuesOf(*given)) {
        if (std::ranges::count(kQuerySettings, name) == 0)
          given->Refuse(name, "is no setting of a query");
        settings.Set(name, value);
      }
    }
    SpanNode node = ParseSpanQuery(text_);
    Statement statement = {nullptr, node.kind == Kind::kMap, CheckNames(node, request_.catalog),
                           text_.size()};
    const auto query =
        std::make_shared<PreparedQuery>(request_.tenant->engine, std::move(node), settings.query);
    statement.query = query;
    statement.bytes += query->shape().nodes * kNodeBytes;
    return {std::move(statement), query};
  }

  // The one that it names, or else a new one.
  Statement Open() {
    const std::optional<std::string> id = fields.Text("prepared");
    if (!id) return Prepare().first;
    for (const char* name : {"query", "settings"}) {
      if (fields.Take(name) != nullptr) fields.Refuse(name, "cannot stand beside prepared");
    }
    return request_.tenant->statements.Find(*id);
  }

  SpanValues Values() {
    std::optional<Fields> given = fields.Object("params");
    return given ? ValuesOf(*given) : SpanValues();
  }

 private:
  const Request& request_;
  std::string_view text_;
  Json json_ = Json::object();

 public:
  Fields fields{json_};
};

bool WantsStream(std::string_view parameters) {
  if (parameters == "stream=true") return true;
  if (parameters.empty() || parameters == "stream=false") return false;
  throw Refusal(Status::kBadRequest,
                "The URL takes only stream=true or stream=false, not " +
                    Excerpt(RepairUtf8(std::string(parameters))) + ".",
                "", "stream");
}

OrderedJson FiguresOf(Tally& tally) {
  tally.Finish();
  const Stats stats = tally.Snapshot();
  OrderedJson figures = {{"inputs_ready_seconds", stats.inputs_ready_seconds}};
  for (const auto& [name, value] : stats.Named())
    std::visit([&, key = std::string(name)](auto number) { figures[key] = number; }, value);
  return figures;
}

OrderedJson Shown(const SpanResult& result) {
  OrderedJson generations = OrderedJson::array();
  for (const auto& [text, reason, seed, depth, probabilities] : result.generations) {
    generations.push_back(
        {{"text", text},
         {"finish_reason", NameOf(reason)},
         {"seed", seed},
         {"depth", depth},
         {"probabilities", OrderedJson::object_t(probabilities.begin(), probabilities.end())}});
  }
  return {{"text", result.text}, {"generations", std::move(generations)}};
}

void RunRows(const PreparedQuery& query, Fields& fields, Request& request) {
  CheckRowCount(query.shape(), fields.Need("rows").size());
  std::vector<SpanValues> rows;
  for (Fields& row : fields.Objects("rows")) {
    for (const std::string& name : query.parameters()) {
      if (!row.json().contains(name)) row.Refuse(name, "is missing");
    }
    rows.push_back(ValuesOf(row));
  }
  fields.Finish();
  const SpanWatch watch = {request.Count(false, query.settings().token_budget), request.poll};
  OrderedJson results = OrderedJson::array();
  for (const SpanResult& result : query.RunMany(rows, watch))
    results.emplace_back(Shown(result))["error"] =
        result.error.empty() ? OrderedJson() : OrderedJson(result.error);
  request.Reply(
      {{"object", "list"}, {"results", std::move(results)}, {"stats", FiguresOf(*watch.tally)}});
}

void RunOnce(const Statement& statement, const SpanValues& values, bool streams, Request& request) {
  const PreparedQuery& query = *statement.query;
  const bool is_chat = !streams && !statement.is_map;
  OrderedJson answer =
      CompletionHead(is_chat ? "chat.completion" : "text_completion", statement.model);
  const auto choice = [&](size_t index, std::string_view text, const OrderedJson& reason) {
    OrderedJson entry = {{"index", index}, {"logprobs", nullptr}, {"finish_reason", reason}};
    if (is_chat)
      entry["message"] = {{"role", "assistant"}, {"content", text}, {"refusal", nullptr}};
    if (!is_chat) entry["text"] = text;
    return entry;
  };
  SpanWatch watch = {
      request.Count(query.shape().calls.size() <= kMostUrgentCalls, query.settings().token_budget),
      request.poll};
  if (streams) {
    watch.on_piece = [&](size_t index, std::string_view piece) {
      answer["choices"] = OrderedJson::array({choice(index, piece, nullptr)});
      request.Event(answer);
    };
  }
  const SpanResult result = query.Run(values, watch);
  OrderedJson& choices = answer["choices"] = OrderedJson::array();
  for (const SpanGeneration& generation : result.generations) {
    if (generation.depth > 0) continue;
    choices.push_back(
        choice(choices.size(), streams ? "" : generation.text, NameOf(generation.finish_reason)));
  }
  answer.update(Shown(result));
  answer["stats"] = FiguresOf(*watch.tally);
  const Stats stats = watch.tally->Snapshot();
  answer["usage"] = UsageOf(stats.requested_tokens, CachedTokens(stats), stats.generated_tokens);
  if (!streams) return request.Reply(answer);
  request.Event(answer);
  request.EndEvents();
}

}  // namespace

void ExecuteQuery(Request& request) {
  const bool streams = WantsStream(request.parameters);
  Envelope envelope(request);
  const Statement statement = envelope.Open();
  if (envelope.fields.Take("rows") != nullptr) {
    if (streams) envelope.fields.Refuse("rows", "cannot be streamed");
    if (envelope.fields.Take("params") != nullptr)
      envelope.fields.Refuse("params", "cannot stand beside rows");
    return RunRows(*statement.query, envelope.fields, request);
  }
  const SpanValues values = envelope.Values();
  envelope.fields.Finish();
  RunOnce(statement, values, streams, request);
}

void ExplainQuery(Request& request) {
  Envelope envelope(request);
  const Statement statement = envelope.Open();
  const SpanValues values = envelope.Values();
  envelope.fields.Finish();
  request.Reply({{"plan", statement.query->Explain(values, {.poll = request.poll})}});
}

// Statements that held their KV would soon hold all of it, so it is left to the cache.
void PrepareQuery(Request& request) {
  Envelope envelope(request);
  const auto [statement, query] = envelope.Prepare();
  const bool prefills = envelope.fields.Flag("prefill").value_or(true);
  envelope.fields.Finish();
  Statements& statements = request.tenant->statements;
  statements.CheckRoom(statement);
  const SpanWatch watch = {request.Count(false, query->settings().token_budget), request.poll};
  if (prefills) query->Prefill(watch);
  query->LetGo();
  request.Reply({{"id", statements.Add(statement)},
                 {"object", "prepared"},
                 {"parameters", query->parameters()},
                 {"stats", FiguresOf(*watch.tally)}});
}

void DropQuery(Request& request) {
  request.tenant->statements.Drop(request.rest);
  request.Reply({{"id", request.rest}, {"deleted", true}});
}

}  // namespace spanwise
