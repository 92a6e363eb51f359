#include "base/resources.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace spanwise {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number that opens a file. Nothing if there is no file, or if it says "max" or -1.
std::optional<int64_t> ReadNumber(const fs::path& file) {
  int64_t number = 0;
  if (std::ifstream(file) >> number && number >= 0) return number;
  return std::nullopt;
}

// The number after `key`, in a file of one key and number a line.
std::optional<int64_t> ReadField(const fs::path& file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line, name; std::getline(lines, line);) {
    int64_t number = 0;
    if (std::istringstream(line) >> name >> number && name == key) return number;
  }
  return std::nullopt;
}

// The folders of the control groups, of either version, that hold this process.
std::vector<fs::path> ControlGroups(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

MemoryLimits UsableMemory(const fs::path& root) {
  const auto kibibytes = [&](const char* file, const char* key) {
    const std::optional<int64_t> amount = ReadField(root / file, key);
    return amount ? *amount * 1024 : kUnlimited;
  };
  MemoryLimits limits = {kibibytes("proc/meminfo", "MemTotal:"),
                         kibibytes("proc/meminfo", "MemAvailable:")};
  const auto apply = [&](int64_t limit, int64_t used) {
    limits.total = std::min(limits.total, limit);
    limits.available = std::min(limits.available, std::max<int64_t>(limit - used, 0));
  };
  // Cached files count against a group too, but give way when memory is needed.
  for (const fs::path& group : ControlGroups(root)) {
    for (const auto& [file, used] :
         {std::pair("memory.max", "anon"), std::pair("memory.limit_in_bytes", "total_rss")}) {
      if (const auto limit = ReadNumber(group / file)) {
        apply(*limit, ReadField(group / "memory.stat", used).value_or(0));
      }
    }
  }
  for (const auto& [resource, used] :
       {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      apply(static_cast<int64_t>(limit.rlim_cur), kibibytes("proc/self/status", used));
    }
  }
  return limits;
}

int UsableCores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const fs::path& group : ControlGroups(root)) {
    int64_t quota = ReadNumber(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = ReadNumber(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(cores);
}

}  // namespace spanwise
