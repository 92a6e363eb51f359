#include "server/metrics.h"

#include <algorithm>
#include <sstream>

#include "engine/runner.h"

namespace spanwise {
namespace {

std::string Label(std::string_view name, std::string_view value) {
  std::string label = std::string(name) + "=\"";
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') label += '\\';
    label += c == '\n' ? 'n' : c;
  }
  return label + '"';
}

class Page {
 public:
  Page() { text_.precision(12); }

  void Begin(std::string_view name, std::string_view type, std::string_view meaning) {
    name_ = name;
    text_ << "# HELP " << name << ' ' << meaning << "\n# TYPE " << name << ' ' << type << '\n';
  }

  template <class Number>
  void Add(Number value, const std::string& labels = "", std::string_view suffix = "") {
    text_ << name_ << suffix << (labels.empty() ? "" : "{" + labels + "}") << ' ' << value << '\n';
  }

  std::string text() const { return text_.str(); }

 private:
  std::ostringstream text_;
  std::string_view name_;
};

void AddGauges(const Catalog& catalog, Page& page) {
  const auto each = [&](std::string_view name, std::string_view meaning, const auto& add) {
    page.Begin(name, "gauge", meaning);
    for (const Catalog::Model& model : catalog.models())
      add(model.engine->runner(), Label("model_name", model.description.name));
  };
  using Labels = const std::string&;
  // Each text to embed counts as a call.
  const auto calls = [&](std::string_view name, std::string_view meaning, const auto& count) {
    each(name, meaning,
         [&](const Runner& runner, Labels labels) { page.Add(count(runner), labels); });
    if (const std::optional<Catalog::Model>& model = catalog.embedding_model())
      page.Add(count(*model->embedder), Label("model_name", model->description.name));
  };
  calls("vllm:num_requests_waiting", "Model calls that wait for a step or for pages.",
        [](const auto& model) { return model.waiting(); });
  calls("vllm:num_requests_running", "Model calls under way.",
        [](const auto& model) { return model.running(); });
  each("vllm:kv_cache_usage_perc", "The share of KV pages that cannot be evicted, from 0 to 1.",
       [&](const Runner& runner, Labels labels) {
         page.Add(double(runner.forest().Count().held) / runner.forest().capacity(), labels);
       });
  each("spanwise_kv_pages", "KV pages, of one token each.",
       [&](const Runner& runner, Labels labels) {
         const Forest::Census pages = runner.forest().Count();
         for (const auto& [state, count] :
              {std::pair("free", pages.free), {"cached", pages.cached}, {"held", pages.held}}) {
           page.Add(count, labels + "," + Label("state", state));
         }
       });
  page.Begin("spanwise_prepared_statements", "gauge", "Those of all keys.");
  page.Add(catalog.CountStatements());
}

}  // namespace

int64_t CachedTokens(const Stats& work) {
  return std::max<int64_t>(work.requested_tokens - work.fresh_tokens, 0);
}

void Metrics::Histogram::Add(double seconds) {
  ++counts.at(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin());
  sum += seconds;
}

void Metrics::Add(std::string_view route, Status status, double seconds, const Stats& work) {
  const std::lock_guard lock(mutex_);
  ++requests_[{route, status}];
  if (status == Status::kOk) durations_[route].Add(seconds);
  if (work.first_token_seconds > 0) first_tokens_[route].Add(work.first_token_seconds);
  prompt_tokens_ += work.requested_tokens;
  cached_tokens_ += CachedTokens(work);
  generated_tokens_ += work.generated_tokens;
}

std::string Metrics::Show(const Catalog& catalog, int requests) const {
  Page page;
  AddGauges(catalog, page);
  const auto single = [&](const char* name, const char* type, const char* meaning, int64_t value) {
    page.Begin(name, type, meaning);
    page.Add(value);
  };
  const auto histograms = [&](const char* name, const char* meaning, const Histograms& all) {
    page.Begin(name, "histogram", meaning);
    for (const auto& [route, histogram] : all) {
      const std::string labels = Label("route", route);
      int64_t count = 0;
      for (size_t i = 0; i <= kBounds.size(); ++i) {
        const std::string bound = i < kBounds.size() ? Concatenate(kBounds.at(i)) : "+Inf";
        page.Add(count += histogram.counts.at(i), labels + "," + Label("le", bound), "_bucket");
      }
      page.Add(histogram.sum, labels, "_sum");
      page.Add(count, labels, "_count");
    }
  };
  const std::lock_guard lock(mutex_);
  single("spanwise_requests_in_progress", "gauge", "Those that count towards the limit.", requests);
  page.Begin("spanwise_requests_total", "counter",
             "Requests that have ended. 499: the client left.");
  for (const auto& [key, count] : requests_) {
    page.Add(count, Label("route", key.first) + "," +
                        Label("status", std::to_string(static_cast<int>(key.second))));
  }
  single("spanwise_prompt_tokens_total", "counter", "Of the calls that were answered.",
         prompt_tokens_);
  single("spanwise_cached_tokens_total", "counter", "Those that were not computed.",
         cached_tokens_);
  single("spanwise_generated_tokens_total", "counter", "Generated tokens.", generated_tokens_);
  histograms("spanwise_request_seconds", "Of the requests that succeeded.", durations_);
  histograms("spanwise_first_token_seconds", "Until a request's first token.", first_tokens_);
  return page.text();
}

}  // namespace spanwise
