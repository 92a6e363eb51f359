// The settings, and the one table from which SQL, Python and the command line learn them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace spanwise {

enum class Precision { kInt8, kF32 };

struct Settings {
  std::string model = "ibm-granite/granite-3.3-2b-instruct";
  std::string device = "auto";
  Precision precision = Precision::kInt8;
  std::string kernels = "auto";
  int threads = 0;        // 0: the cores that this process may use.
  int64_t kv_memory = 0;  // Bytes. 0: from the memory that this process may use.
  int step_tokens = 512;

  // Each throws an Error for an unknown name, and `Set` for a bad value too.
  void Set(std::string_view name, std::string_view value);
  std::string Get(std::string_view name) const;

  bool operator==(const Settings&) const = default;
};

struct SettingInfo {
  std::string_view name;
  std::string_view meaning;
  void (*set)(Settings&, std::string_view);
  std::string (*get)(const Settings&);
};

std::span<const SettingInfo> AllSettings();

}  // namespace spanwise
