#include "base/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "base/error.h"
#include "base/resources.h"

namespace spanwise {
namespace {

// Names and keywords are the same in any letter case and with any spaces around them.
std::string Fold(std::string_view text) {
  const size_t first = std::min(text.find_first_not_of(' '), text.size());
  std::string folded(text.substr(first, text.find_last_not_of(' ') + 1 - first));
  for (char& c : folded) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return folded;
}

constexpr std::array<std::string_view, 5> kDevices = {"auto", "cpu", "cuda", "cuda:N", "null"};
constexpr std::string_view kNumberedGpu = "cuda:";
constexpr std::array<std::string_view, 5> kPrecisions = {"auto", "int8", "f32", "bf16", "fp8"};
constexpr std::array<std::string_view, 3> kStoreAnswers = {"unfinished", "all", "none"};
constexpr std::array<std::string_view, 3> kOnError = {"fail", "null", "truncate"};
constexpr std::array<std::string_view, 3> kPlusAttention = {"balanced", "fast", "full"};
constexpr std::array<std::string_view, 2> kMachines = {"this", "h100"};

template <class Choice = size_t>
Choice ParseChoice(std::string_view text, std::span<const std::string_view> names) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (Fold(text) == names[i]) return static_cast<Choice>(i);
  }
  throw Error("one of ", ListOf(names));
}

template <class Choice>
std::string NameOf(Choice choice, std::span<const std::string_view> names) {
  return std::string(names[static_cast<size_t>(choice)]);
}

template <class Number>
Number ParseNumber(std::string_view text, Number least, Number most) {
  const std::string folded = Fold(text);
  const char* end = folded.data() + folded.size();
  Number number = -1;
  if (std::from_chars(folded.data(), end, number).ptr == end && number >= least && number <= most) {
    return number;
  }
  throw Error(std::is_integral_v<Number> ? "a whole number" : "a number", " from ", least, " to ",
              FormatCount(static_cast<int64_t>(most)));
}

Rewrites ParseRewrites(std::string_view text) {
  std::string spaced = Fold(text);
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream names(spaced);
  Rewrites rewrites;
  for (std::string name; names >> name;) {
    if (name == "all") {
      rewrites.disabled.set();
    } else if (name != "none") {
      rewrites.disabled.set(ParseChoice(name, kRewriteNames));
    }
  }
  return rewrites;
}

std::string ShowRewrites(const Rewrites& rewrites) {
  std::string listed;
  for (size_t i = 0; i < kRewriteNames.size(); ++i) {
    if (rewrites.disabled[i]) listed.append(listed.empty() ? "" : ",").append(kRewriteNames[i]);
  }
  return rewrites.disabled.none() ? "none" : rewrites.disabled.all() ? "all" : listed;
}

int64_t ParseBytes(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 10> kUnits = {{{"", 1},
                                                                           {"b", 1},
                                                                           {"kb", 1e3},
                                                                           {"mb", 1e6},
                                                                           {"gb", 1e9},
                                                                           {"tb", 1e12},
                                                                           {"kib", 0x1p10},
                                                                           {"mib", 0x1p20},
                                                                           {"gib", 0x1p30},
                                                                           {"tib", 0x1p40}}};
  const std::string folded = Fold(text);
  double amount = 0;
  const std::string unit =
      Fold(std::from_chars(folded.data(), folded.data() + folded.size(), amount).ptr);
  for (const auto& [name, size] : kUnits) {
    if (unit == name && amount * size >= 1 && amount * size <= 0x1p50) {
      return std::llround(amount * size);
    }
  }
  throw Error("a size such as 512MB or 2GiB");
}

std::string_view ParseModel(std::string_view text) {
  if (text.empty()) throw Error("a Hugging Face name or a folder");
  return text;
}

std::string ParseDevice(std::string_view text) {
  const std::string folded = Fold(text);
  if (!folded.starts_with(kNumberedGpu)) return std::string(kDevices[ParseChoice(text, kDevices)]);
  try {
    return Concatenate(kNumberedGpu, ParseNumber(folded.substr(kNumberedGpu.size()), 0, 1023));
  } catch (const Error& wanted) {
    throw Error(kNumberedGpu, " and ", wanted.what());
  }
}

std::vector<std::string> ParseEndpoints(std::string_view text) {
  std::string spaced(Fold(text) == "none" ? "" : text);
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream given(spaced);
  std::vector<std::string> urls;
  for (std::string url; given >> url;) {
    if (!Fold(url).starts_with("http://") && !Fold(url).starts_with("https://"))
      throw Error("URLs between commas, such as http://127.0.0.1:8000");
    // OpenAI's clients take the address with /v1, so it is often written that way.
    for (const std::string_view end : {"/", "/v1"}) {
      if (url.ends_with(end)) url.resize(url.size() - end.size());
    }
    if (std::ranges::count(urls, url) == 0) urls.push_back(url);
  }
  return urls;
}

std::string ShowEndpoints(std::span<const std::string> urls) {
  return urls.empty() ? "none" : ListOf(urls, {}, ",");
}

bool IsAuto(std::string_view text) { return Fold(text) == "auto"; }
std::string OrAuto(int64_t number) { return number == 0 ? "auto" : std::to_string(number); }

// Each `set` throws an Error that says what the value must be.
constexpr std::array<SettingInfo, 19> kSettings = {{
    {"model", "A Hugging Face name or a folder.",
     [](Settings& s, std::string_view v) { s.model = ParseModel(v); },
     [](const Settings& s) { return s.model; }},
    {"embedding_model", "The model that indexes texts for retrieval.",
     [](Settings& s, std::string_view v) { s.embedding_model = ParseModel(v); },
     [](const Settings& s) { return s.embedding_model; }},
    {"device", "Where the model runs: auto, cpu, cuda or cuda:N. null computes nothing.",
     [](Settings& s, std::string_view v) { s.device = ParseDevice(v); },
     [](const Settings& s) { return s.device; }},
    {"precision",
     "On a CPU int8, or f32 as the reference. On a GPU bf16 or fp8. auto is the first.",
     [](Settings& s, std::string_view v) { s.precision = ParseChoice<Precision>(v, kPrecisions); },
     [](const Settings& s) { return NameOf(s.precision, kPrecisions); }},
    {"kernels", "The CPU kernels: auto takes the fastest that the processor can run.",
     [](Settings& s, std::string_view v) { s.kernels = Fold(v); },
     [](const Settings& s) { return s.kernels; }},
    {"threads", "Threads for the model: auto takes the cores that this process may use.",
     [](Settings& s, std::string_view v) { s.threads = IsAuto(v) ? 0 : ParseNumber(v, 1, 1024); },
     [](const Settings& s) { return OrAuto(s.threads); }},
    {"kv_memory", "Memory for KV, such as 512MB: auto takes a part of what the model leaves.",
     [](Settings& s, std::string_view v) { s.kv_memory = IsAuto(v) ? 0 : ParseBytes(v); },
     [](const Settings& s) { return OrAuto(s.kv_memory); }},
    {"kv_disk", "Room in cache_dir for the KV of spans, such as 10GB. 0 keeps none.",
     [](Settings& s, std::string_view v) { s.kv_disk = Fold(v) == "0" ? 0 : ParseBytes(v); },
     [](const Settings& s) { return std::to_string(s.kv_disk); }},
    {"step_tokens", "The most tokens in one forward pass: auto is 512, or 8,448 on a GPU.",
     [](Settings& s, std::string_view v) {
       s.step_tokens = IsAuto(v) ? 0 : ParseNumber(v, 1, 32'768);
     },
     [](const Settings& s) { return OrAuto(s.step_tokens); }},
    {"endpoint", "Run the model on these spanwise servers: URLs between commas.",
     [](Settings& s, std::string_view v) { s.endpoints = ParseEndpoints(v); },
     [](const Settings& s) { return ShowEndpoints(s.endpoints); }},
    {"api_key", "The key for those servers: auto is SPANWISE_API_KEY.",
     [](Settings& s, std::string_view v) { s.api_key = IsAuto(v) ? "" : v; },
     [](const Settings& s) { return s.api_key.empty() ? "auto" : s.api_key; }},
    {"cache_dir", "Where answers are stored: auto is SPANWISE_CACHE_DIR, or ~/.cache/spanwise.",
     [](Settings& s, std::string_view v) { s.query.cache_dir = IsAuto(v) ? "" : v; },
     [](const Settings& s) { return s.query.cache_dir.empty() ? "auto" : s.query.cache_dir; }},
    {"store_answers", "Which queries' answers stay on disk: unfinished, all or none.",
     [](Settings& s, std::string_view v) {
       s.query.store_answers = ParseChoice<StoreAnswers>(v, kStoreAnswers);
     },
     [](const Settings& s) { return NameOf(s.query.store_answers, kStoreAnswers); }},
    {"on_error", "For a row that cannot be answered: fail, null or truncate.",
     [](Settings& s, std::string_view v) { s.query.on_error = ParseChoice<OnError>(v, kOnError); },
     [](const Settings& s) { return NameOf(s.query.on_error, kOnError); }},
    {"token_budget", "A query stops, with an error, once it has computed more tokens than this.",
     [](Settings& s, std::string_view v) {
       s.query.token_budget = Fold(v) == "none" ? 0 : ParseNumber<int64_t>(v, 1, 1e15);
     },
     [](const Settings& s) {
       return s.query.token_budget == 0 ? "none" : std::to_string(s.query.token_budget);
     }},
    {"plus_attention", "How the spans of a plus are read: balanced, fast, or full as a cross.",
     [](Settings& s, std::string_view v) {
       s.query.plus_attention = ParseChoice<PlusAttention>(v, kPlusAttention);
     },
     [](const Settings& s) { return NameOf(s.query.plus_attention, kPlusAttention); }},
    {"disabled_rewrites", "Names between commas, or all. Changes cost, never answers.",
     [](Settings& s, std::string_view v) { s.query.rewrites = ParseRewrites(v); },
     [](const Settings& s) { return ShowRewrites(s.query.rewrites); }},
    {"explain_machine", "The machine on which EXPLAIN prices a plan: this or h100.",
     [](Settings& s, std::string_view v) {
       s.query.explain_machine = ParseChoice<ExplainMachine>(v, kMachines);
     },
     [](const Settings& s) { return NameOf(s.query.explain_machine, kMachines); }},
    {"dollars_per_hour", "What EXPLAIN takes an hour of an H100 to cost.",
     [](Settings& s, std::string_view v) { s.query.dollars_per_hour = ParseNumber(v, 0.0, 1e4); },
     [](const Settings& s) { return Concatenate(s.query.dollars_per_hour); }},
}};

const SettingInfo& Find(std::string_view name) {
  for (const SettingInfo& setting : kSettings) {
    if (setting.name == Fold(name)) return setting;
  }
  throw Error("There is no setting ", Excerpt(name), ". The settings are ",
              ListOf(kSettings, &SettingInfo::name), ".");
}

}  // namespace

std::filesystem::path QuerySettings::CacheFolder() const {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  if (cache_dir.starts_with("~/")) return variable("HOME") / cache_dir.substr(2);
  if (!cache_dir.empty()) return cache_dir;
  for (const auto& [name, inside] : {std::pair("SPANWISE_CACHE_DIR", ""),
                                     {"XDG_CACHE_HOME", "spanwise"},
                                     {"HOME", ".cache/spanwise"}}) {
    if (!variable(name).empty()) return variable(name) / inside;
  }
  throw Error("There is no home folder to store answers in. Set cache_dir, or store_answers=none.");
}

void Settings::Set(std::string_view name, std::string_view value) {
  const SettingInfo& setting = Find(name);
  try {
    setting.set(*this, value);
  } catch (const Error& wanted) {
    throw Error("The setting ", setting.name, " must be ", wanted.what(), ", not ", Excerpt(value),
                ".");
  }
}

std::string Settings::Get(std::string_view name) const { return Find(name).get(*this); }

int Settings::Threads() const { return threads > 0 ? threads : UsableCores(); }

std::optional<int> Settings::Gpu() const {
  if (device == "cuda") return 0;
  if (!device.starts_with(kNumberedGpu)) return std::nullopt;
  return std::stoi(device.substr(kNumberedGpu.size()));
}

Settings Settings::Resolved() const {
  const bool on_gpu = Gpu().has_value();
  Settings resolved = *this;
  // 66 tiles of 128 rows, which the 132 processors of an H100 share with none left over.
  if (step_tokens == 0) resolved.step_tokens = on_gpu ? 8448 : 512;
  if (precision == Precision::kAuto) {
    resolved.precision = on_gpu ? Precision::kBf16 : Precision::kInt8;
  } else if (on_gpu != (precision == Precision::kBf16 || precision == Precision::kFp8)) {
    throw Error("The precision ", Get("precision"),
                on_gpu ? " is for a CPU. On a GPU choose bf16 or fp8."
                       : " is for a GPU. Set device=cuda, or choose int8 or f32.");
  }
  return resolved;
}

std::span<const SettingInfo> AllSettings() { return kSettings; }

}  // namespace spanwise
