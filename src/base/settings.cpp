#include "base/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <initializer_list>

#include "base/error.h"

namespace spanwise {
namespace {

// Names and keywords are the same in any letter case and with any spaces around them.
std::string Fold(std::string_view text) {
  const size_t first = std::min(text.find_first_not_of(' '), text.size());
  std::string folded(text.substr(first, text.find_last_not_of(' ') + 1 - first));
  for (char& c : folded) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return folded;
}

std::string ParseChoice(std::string_view text, std::initializer_list<std::string_view> choices) {
  std::string folded = Fold(text);
  std::string listed;
  for (const std::string_view choice : choices) {
    if (folded == choice) return folded;
    listed.append(listed.empty() ? "" : ", ").append(choice);
  }
  throw Error("one of ", listed);
}

int ParseCount(std::string_view text, int most) {
  const std::string folded = Fold(text);
  const char* end = folded.data() + folded.size();
  int count = 0;
  if (std::from_chars(folded.data(), end, count).ptr != end || count < 1 || count > most) {
    throw Error("a whole number from 1 to ", most);
  }
  return count;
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

bool IsAuto(std::string_view text) { return Fold(text) == "auto"; }
std::string OrAuto(int64_t number) { return number == 0 ? "auto" : std::to_string(number); }

// Each `set` throws an Error that says what the value must be.
constexpr std::array<SettingInfo, 7> kSettings = {{
    {"model", "A Hugging Face name or a folder.",
     [](Settings& s, std::string_view v) {
       if (v.empty()) throw Error("a Hugging Face name or a folder");
       s.model = v;
     },
     [](const Settings& s) { return s.model; }},
    {"device", "Where the model runs: auto or cpu.",
     [](Settings& s, std::string_view v) {
       s.device = ParseChoice(v, {"auto", "cpu"});
     },
     [](const Settings& s) { return s.device; }},
    {"precision", "int8, or f32 as the reference.",
     [](Settings& s, std::string_view v) {
       s.precision = ParseChoice(v, {"int8", "f32"}) == "f32" ? Precision::kF32 : Precision::kInt8;
     },
     [](const Settings& s) {
       return std::string(s.precision == Precision::kF32 ? "f32" : "int8");
     }},
    {"kernels", "The CPU kernels: auto takes the fastest that the processor can run.",
     [](Settings& s, std::string_view v) { s.kernels = Fold(v); },
     [](const Settings& s) { return s.kernels; }},
    {"threads", "Threads for the model: auto takes the cores that this process may use.",
     [](Settings& s, std::string_view v) { s.threads = IsAuto(v) ? 0 : ParseCount(v, 1024); },
     [](const Settings& s) { return OrAuto(s.threads); }},
    {"kv_memory", "Memory for KV, such as 512MB: auto takes a quarter of what the model leaves.",
     [](Settings& s, std::string_view v) { s.kv_memory = IsAuto(v) ? 0 : ParseBytes(v); },
     [](const Settings& s) { return OrAuto(s.kv_memory); }},
    {"step_tokens", "The most tokens in one forward pass. Changes speed, never answers.",
     [](Settings& s, std::string_view v) { s.step_tokens = ParseCount(v, 8192); },
     [](const Settings& s) { return std::to_string(s.step_tokens); }},
}};

const SettingInfo& Find(std::string_view name) {
  std::string names;
  for (const SettingInfo& setting : kSettings) {
    if (setting.name == Fold(name)) return setting;
    names.append(names.empty() ? "" : ", ").append(setting.name);
  }
  throw Error("There is no setting ", Excerpt(name), ". The settings are ", names, ".");
}

}  // namespace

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

std::span<const SettingInfo> AllSettings() { return kSettings; }

}  // namespace spanwise
