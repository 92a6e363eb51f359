#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/embedder.h"
#include "engine/engine.h"

namespace spanwise {

// The models that queries name, all with the same settings. Each is opened on its first use and
// stays until this is destroyed. They take turns on the cores. Safe to share between threads.
class Models {
 public:
  enum class Need { kAllButWeights, kWeights, kEmbedder };
  // Gives the folder of the model with this name, with the files that are needed in it.
  using Finder = std::function<std::filesystem::path(const std::string&, Need, const Poll&)>;

  // With no finder, a model's name must be its folder.
  explicit Models(Settings settings, Finder finder = {});

  const Settings& settings() const { return settings_; }

  // An empty name stands for the setting. The engine's weights may not be loaded, or even fetched.
  Engine& Open(const std::string& name = "", const Poll& poll = NeverStop);
  // Fetches and loads the weights unless that is done, and returns the seconds it took or 0.
  double Load(Engine& engine, const Poll& poll = NeverStop);

  // Adds the time that loading takes to `load_seconds`, if given.
  Embedder& OpenEmbedder(const std::string& name = "", const Poll& poll = NeverStop,
                         double* load_seconds = nullptr);

 private:
  const Settings settings_;
  const Finder finder_;
  const std::shared_ptr<Turns> turns_ = std::make_shared<Turns>();
  std::timed_mutex mutex_;
  std::map<std::string, std::unique_ptr<Engine>> engines_;
  // By name and by folder, since several names may stand for one.
  std::map<std::string, std::shared_ptr<Embedder>> embedders_;
};

}  // namespace spanwise
