#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/embedder.h"
#include "engine/engine.h"

namespace spanwise {

// The engines of one database, which all its connections share. Safe to share between threads.
class EnginePool {
 public:
  // The engine with these settings, whatever `settings.query` are. Its weights may not be loaded
  // yet.
  std::shared_ptr<Engine> Open(Settings settings, const std::filesystem::path& folder,
                               const Poll& poll);

  // The engine that stands for `settings.model` on the servers of `settings.endpoints`. It asks
  // them each time, since they may have changed.
  std::shared_ptr<Engine> OpenRemote(const Settings& settings, const Poll& poll);

  // It stays until the database closes.
  std::shared_ptr<Embedder> OpenEmbedder(const Settings& settings,
                                         const std::filesystem::path& folder, const Poll& poll);
  // As OpenRemote, for the embedding model `name`.
  std::shared_ptr<Embedder> OpenRemoteEmbedder(Settings settings, const std::string& name,
                                               const Poll& poll);

  // Call before `engine`'s weights are used. The first time, destroys the engines that no query
  // holds, so that a change of settings does not keep two models in memory.
  void MakeRoomFor(const Engine& engine, const Poll& poll);

 private:
  struct Entry {
    std::filesystem::path folder;
    std::shared_ptr<Engine> engine;
    bool has_room = false;
  };

  const std::shared_ptr<Turns> turns_ = std::make_shared<Turns>();
  std::timed_mutex mutex_;
  std::vector<Entry> entries_;
  // By the name asked for.
  std::map<std::string, std::shared_ptr<Engine>> remotes_;
  std::map<std::string, std::shared_ptr<Embedder>> remote_embedders_;
  // By folder, kernels and threads.
  std::map<std::tuple<std::filesystem::path, std::string, int>, std::shared_ptr<Embedder>>
      embedders_;
};

}  // namespace spanwise
