// The server's command line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"

namespace spanwise {

// A file or a folder, and what requests call it.
struct Listed {
  std::string name;
  std::filesystem::path path;
};

struct ServerOptions {
  // The first is the default.
  std::vector<Listed> models;
  std::optional<Listed> embedding_model;
  std::vector<Listed> corpora;
  Settings settings;
  std::string host = "127.0.0.1";
  int port = 8000;
  std::vector<std::string> api_keys;
  bool is_open = false;
  int64_t most_body_bytes = 32'000'000;
  int most_requests = 256;
  int most_prepared = 256;
  int idle_seconds = 75;
  int patience_seconds = 30;
  int prepared_seconds = 3600;
  int drain_seconds = 30;
};

// None if the arguments only asked for a text, which has been printed. Throws an Error.
std::optional<ServerOptions> ReadOptions(int count, char** arguments);

}  // namespace spanwise
