
#include "base/error.h"
#include "python/bindings.h"
#include "span/embeddings.h"
#include "span/remote/affinity.h"
#include "span/span_engine.h"

namespace spanwise {
namespace {

// Runs `action`, without the GIL, under a watch. `progress` is None or takes the figures, and
// `on_text` is None or takes text. Returns the figures.
template <class Action>
nb::dict Watched(const PreparedQuery& query, const nb::object& progress, const nb::object& on_text,
                 const Action& action) {
  SpanWatch watch = {std::make_shared<Tally>(query.settings().token_budget)};
  watch.poll = [&, since = Stopwatch()]() mutable {
    if (since.Seconds() < 0.005) return;
    since = {};
    RaiseSignals();
    if (progress.is_none()) return;
    const Stats stats = watch.tally->Snapshot();
    const nb::gil_scoped_acquire gil;
    progress(ToDict(stats));
  };
  if (!on_text.is_none()) {
    watch.on_text = [&](std::string_view text) {
      const nb::gil_scoped_acquire gil;
      on_text(text);
    };
  }
  {
    const nb::gil_scoped_release released;
    action(watch);
    watch.tally->Finish();
  }
  const Stats stats = watch.tally->Snapshot();
  nb::dict figures = ToDict(stats);
  figures["inputs_ready_seconds"] = stats.inputs_ready_seconds;
  return figures;
}

nb::tuple ToTuple(const SpanResult& result) {
  nb::list generations;
  for (const auto& [text, reason, seed, depth, probabilities] : result.generations) {
    generations.append(nb::make_tuple(text, reason == FinishReason::kStop ? "stop" : "length", seed,
                                      depth, probabilities));
  }
  return nb::make_tuple(result.text, generations, result.error);
}

nb::dict PrefillFixed(PreparedQuery& query) {
  return Watched(query, nb::none(), nb::none(),
                 [&](const SpanWatch& watch) { query.Prefill(watch); });
}

nb::tuple Run(const PreparedQuery& query, const SpanValues& values, const nb::object& progress,
              const nb::object& on_text) {
  SpanResult result;
  const nb::dict stats = Watched(
      query, progress, on_text, [&](const SpanWatch& watch) { result = query.Run(values, watch); });
  return nb::make_tuple(ToTuple(result), stats);
}

nb::tuple RunMany(const PreparedQuery& query, const std::vector<SpanValues>& rows,
                  const nb::object& progress) {
  std::vector<SpanResult> results;
  const nb::dict stats = Watched(query, progress, nb::none(), [&](const SpanWatch& watch) {
    results = query.RunMany(rows, watch);
  });
  nb::list all;
  for (const SpanResult& result : results) all.append(ToTuple(result));
  return nb::make_tuple(all, stats);
}

// Returns the passages.
std::vector<std::string> Index(SpanEngine& engine,
                               const std::vector<std::pair<std::string, std::string>>& texts,
                               const std::filesystem::path& file, size_t passage_tokens) {
  std::vector<Corpus::Document> documents;
  documents.reserve(texts.size());
  for (const auto& [title, text] : texts) documents.push_back({title, text});
  std::string model = engine.models().settings().embedding_model;
  Embedder& embedder = engine.models().OpenEmbedder(model, RaiseSignals);
  if (embedder.fleet() != nullptr) {
    model = embedder.fleet()->model().name;
  } else if (std::filesystem::is_directory(model)) {
    model = std::filesystem::canonical(model);
  }
  const Corpus corpus(documents, embedder, model, passage_tokens, RaiseSignals);
  corpus.Save(file);
  return corpus.passages();
}

std::vector<float> Embed(SpanEngine& engine, const std::vector<std::string>& texts) {
  Embedder& embedder = engine.models().OpenEmbedder("", RaiseSignals);
  // To a server it is a request like any other for embeddings.
  Tally tally(0, embedder.fleet() != nullptr);
  return Embeddings(embedder, nullptr, tally, RaiseSignals)
      .Of(std::vector<std::string_view>(texts.begin(), texts.end()), false);
}

std::vector<std::string> NextKeys(AffinityKeys& keys, std::string_view text,
                                  const std::vector<SpanValues>& rows) {
  const SpanNode query = ParseSpanQuery(text);
  std::vector<std::string> next;
  for (const SpanValues& values : rows) {
    if (next.size() % 1024 == 1023) RaiseSignals();
    next.push_back(Hex(keys.Next(PlanSpanQuery(query, {.values = &values}))));
  }
  return next;
}

std::vector<std::string> Ranked(std::string_view affinity, const std::vector<std::string>& urls) {
  std::vector<std::string> ranked;
  for (const size_t server : RankServers(std::stoull(std::string(affinity), nullptr, 16), urls))
    ranked.push_back(urls[server]);
  return ranked;
}

}  // namespace

void BindSpanQueries(nb::module_& module) {
  nb::class_<PreparedQuery>(module, "Query")
      .def(
          "__init__",
          [](PreparedQuery* self, SpanEngine& engine, std::string_view text,
             const Settings& settings) {
            const nb::gil_scoped_release released;
            new (self) PreparedQuery(engine, ParseSpanQuery(text), settings.query);
          },
          nb::keep_alive<1, 2>())
      .def("parameters", &PreparedQuery::parameters)
      .def("prefill", &PrefillFixed)
      .def("run", &Run, nb::arg("values"), nb::arg("progress").none(), nb::arg("on_text").none())
      .def("run_many", &RunMany, nb::arg("rows"), nb::arg("progress").none())
      .def(
          "explain",
          [](const PreparedQuery& query, const SpanValues& values) {
            return query.Explain(values, {.poll = RaiseSignals});
          },
          WithoutGil());
  nb::class_<AffinityKeys>(module, "AffinityKeys")
      .def(nb::init())
      .def("next", &NextKeys, WithoutGil());
  module.def("rank_servers", &Ranked);
  module.def("index", &Index, WithoutGil());
  module.def("embed", &Embed, WithoutGil());
  module.attr("PASSAGE_TOKENS") = Corpus::kPassageTokens;
}

}  // namespace spanwise
