// What this process may use: the machine's resources, within its container's and its own limits.
#pragma once

#include <cstdint>
#include <filesystem>

namespace spanwise {

struct MemoryLimits {
  // The same whatever else runs.
  int64_t total = 0;
  // What could be taken now without swapping or being killed.
  int64_t available = 0;
};

// `root` holds proc/ and sys/.
MemoryLimits UsableMemory(const std::filesystem::path& root = "/");
int UsableCores(const std::filesystem::path& root = "/");

}  // namespace spanwise
