// spanwise._core. Every call that can take long releases the GIL and answers Ctrl-C.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "base/error.h"
#include "base/resources.h"
#include "bench/measures.h"
#include "engine/engine.h"
#include "engine/job_group.h"
#include "engine/runner.h"
#include "span/executor.h"
#include "span/query.h"

namespace nb = nanobind;

namespace spanwise {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// A Poll for calls that have released the GIL.
void RaiseSignals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::dict ToDict(const Stats& stats) {
  nb::dict figures;
  for (const auto& [name, value] : stats.Named()) figures[nb::cast(name)] = value;
  return figures;
}

std::vector<Token> ToTokens(const std::vector<int64_t>& ids, int vocabulary) {
  std::vector<Token> tokens;
  tokens.reserve(ids.size());
  for (const int64_t id : ids) {
    if (id < 0 || id >= vocabulary) {
      throw Error("There is no token ", id, ": the model's are 0 to ", vocabulary - 1, ".");
    }
    tokens.push_back(static_cast<Token>(id));
  }
  return tokens;
}

Role ToRole(std::string_view name) {
  if (name == "system") return Role::kSystem;
  if (name == "user") return Role::kUser;
  if (name == "assistant") return Role::kAssistant;
  throw Error("A message's role must be system, user or assistant, not ", Excerpt(name), ".");
}

std::string Detokenize(const Engine& engine, const std::vector<int64_t>& ids) {
  const int vocabulary = std::max(engine.tokenizer().size(), engine.config().vocabulary);
  return engine.tokenizer().Decode(ToTokens(ids, vocabulary));
}

std::pair<std::string, std::vector<Token>> ChatPrompt(
    const Engine& engine, const std::vector<std::pair<std::string, std::string>>& messages) {
  const ChatLayout& chat = engine.chat();
  Piece prompt = chat.Start(!messages.empty() && ToRole(messages[0].first) == Role::kSystem);
  for (Place place = Place::kFirst; const auto& [role, content] : messages) {
    prompt.Append(chat.Turn(ToRole(role), content, std::exchange(place, Place::kLater)));
  }
  prompt.Append(chat.Cue());
  return {std::move(prompt.text), std::move(prompt.tokens)};
}

std::vector<float> Logits(Engine& engine, const std::vector<int64_t>& ids) {
  if (ids.empty()) throw Error("Logits need at least one token.");
  const std::vector<Token> tokens = ToTokens(ids, engine.config().vocabulary);
  JobGroup group(engine, std::make_shared<Tally>(), RaiseSignals);
  try {
    group.Submit({Job{.context = engine.Root().Extend(tokens), .task = Read{}}});
  } catch (const Error& clause) {
    throw Error("Cannot compute the logits: ", clause.what(), ".");
  }
  return group.Next().logits;
}

// Returns the text, the figures and the generations. `progress` is None or takes the figures.
nb::tuple Run(Engine& engine, const SpanNode& query, const nb::object& progress) {
  const auto tally = std::make_shared<Tally>(engine.settings().query.token_budget);
  SpanResult result;
  {
    const nb::gil_scoped_release released;
    result = RunSpanQuery(engine, query, tally, [&] {
      RaiseSignals();
      if (progress.is_none()) return;
      const Stats stats = tally->Snapshot();
      const nb::gil_scoped_acquire gil;
      progress(ToDict(stats));
    });
    tally->Finish();
  }
  nb::list generations;
  for (const auto& [text, reason, seed, depth] : result.generations) {
    generations.append(
        nb::make_tuple(text, reason == FinishReason::kStop ? "stop" : "length", seed, depth));
  }
  return nb::make_tuple(result.text, ToDict(tally->Snapshot()), generations);
}

// Returns the back end's name, the bytes of the weights, and the bytes of one token's KV.
std::tuple<std::string, int64_t, int64_t> Describe(Engine& engine) {
  engine.Load(RaiseSignals);
  const Backend& backend = engine.runner().backend();
  return {backend.name(), WeightBytes(engine.config(), backend),
          backend.BytesPerPage(AttentionShapeOf(engine.config()))};
}

std::map<std::string, int64_t> SummarizeStore(const std::filesystem::path& folder) {
  const AnswerStore::Summary summary = AnswerStore::Summarize(folder);
  return {{"kept_answers", summary.kept_answers},
          {"unfinished_answers", summary.unfinished_answers},
          {"unfinished_jobs", summary.unfinished_jobs},
          {"bytes", summary.bytes}};
}

void BindBenchmarks(nb::module_& module) {
  module.def("usable_cores", [] { return UsableCores(); });
  module.def("run_load", [](Engine& engine, int streams, int prompt, int generated, uint32_t seed) {
    const Stats stats = [&] {
      const nb::gil_scoped_release released;
      return RunLoad(engine, {streams, prompt, generated, seed}, RaiseSignals);
    }();
    return ToDict(stats);
  });
  module.def(
      "mean_divergence",
      [](Engine& reference, Engine& engine, const std::vector<Token>& tokens) {
        return MeanDivergence(reference, engine, tokens, RaiseSignals);
      },
      WithoutGil());
}

// A message may quote a path, which need not be UTF-8.
void TranslateError(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "replace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

}  // namespace
}  // namespace spanwise

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace spanwise;
  // An engine that a daemon thread still holds at exit is no leak.
  nb::set_leak_warnings(false);
  module.attr("__version__") = SPANWISE_VERSION;

  const nb::handle error = PyErr_NewExceptionWithDoc(
      "spanwise.Error", "A failure, in one line that names its cause.", nullptr, nullptr);
  module.attr("Error") = error;
  nb::register_exception_translator(TranslateError, error.ptr());

  nb::class_<Settings>(module, "Settings")
      .def(nb::init<>())
      .def("set", &Settings::Set)
      .def("get", &Settings::Get)
      .def("cache_folder", [](const Settings& settings) { return settings.query.CacheFolder(); });
  module.def("clear_store", &AnswerStore::Clear, WithoutGil());
  module.def("summarize_store", &SummarizeStore, WithoutGil());
  module.def("all_settings", [] {
    std::vector<std::pair<std::string_view, std::string_view>> settings;
    for (const SettingInfo& setting : AllSettings()) {
      settings.emplace_back(setting.name, setting.meaning);
    }
    return settings;
  });

  nb::class_<SpanNode>(module, "Query").def_static("parse", &ParseSpanQuery, WithoutGil());

  nb::class_<Engine>(module, "Engine")
      .def(nb::init<Settings, std::filesystem::path>(), WithoutGil())
      .def(
          "tokenize",
          [](const Engine& engine, std::string_view text) {
            return engine.tokenizer().Encode(text);
          },
          WithoutGil())
      .def("detokenize", &Detokenize, WithoutGil())
      .def("chat_prompt", &ChatPrompt, WithoutGil())
      .def("logits", &Logits, WithoutGil())
      .def("describe", &Describe, WithoutGil())
      .def("run", &Run, nb::arg("query"), nb::arg("progress").none());
  BindBenchmarks(module);
}
