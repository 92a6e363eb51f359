#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/answer_memory.h"
#include "engine/fleet.h"
#include "engine/turns.h"
#include "kv/context.h"
#include "model/config.h"
#include "text/chat_layout.h"
#include "text/tokenizer.h"

namespace spanwise {

class Runner;

// One model, its KV and the thread that runs it. Work is given to it through a JobGroup, and no
// group may outlive it. Destroying it returns all its memory. Safe to share between threads.
class Engine {
 public:
  // Reads the config, the tokenizer and the chat layout in `folder`, but not yet the weights.
  // `settings.model` is what messages call the model. Throws an Error for one that we cannot read.
  // It shares the cores with the other users of `turns`.
  Engine(const Settings& settings, std::filesystem::path folder,
         std::shared_ptr<Turns> turns = std::make_shared<Turns>())
      : Engine(settings, std::move(folder), std::move(turns), nullptr) {}
  // The same, where `settings.model` is the folder.
  explicit Engine(const Settings& settings) : Engine(settings, settings.model) {}
  // One that stands for a model on servers. It lays prompts out, and never loads or takes jobs.
  static std::unique_ptr<Engine> Remote(const std::shared_ptr<Fleet>& fleet, const Poll& poll);
  ~Engine();

  // The settings that an engine would have. `device=auto` becomes `cuda` where HasProvenGpu, unless
  // a CPU's precision or kernels are asked for, and otherwise stays and means the CPU.
  static Settings Resolve(Settings settings, const std::filesystem::path& folder);

  // They are resolved.
  const Settings& settings() const { return settings_; }
  const ModelConfig& config() const { return config_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatLayout& chat() const { return chat_; }
  // Null unless it is remote.
  Fleet* fleet() const { return fleet_.get(); }
  // How many work for it side by side.
  int servers() const { return fleet_ ? fleet_->CountLiving() : 1; }

  // On the machine that it runs on, as measured now. Loads nothing.
  CostModel Cost() const;

  // Loads the weights unless that is done, and returns the seconds it took or 0.
  double Load(const Poll& poll = NeverStop);
  bool IsLoaded(const Poll& poll = NeverStop);

  // Stands for all that an answer depends on beside its prompt: the content of the model's files,
  // the precision, the kernels and the version of our arithmetic. The first call reads the files.
  Digest Fingerprint(const Poll& poll = NeverStop);

  // Whether the disk has the KV of the context of these tokens. Loads nothing.
  bool HasOnDisk(std::span<const Token> tokens, const Poll& poll = NeverStop);

  AnswerMemory& answers() { return answers_; }

  // The KV pages that it has, or would have if it were loaded now.
  int Pages(const Poll& poll = NeverStop);

  // The context that holds nothing. Tenants share no KV, and only 0 may use the disk. Needs the
  // weights loaded.
  Context Root(uint64_t tenant = 0) const;

  // Needs the weights loaded.
  Runner& runner() const;

 private:
  Engine(const Settings& settings, std::filesystem::path folder, std::shared_ptr<Turns> turns,
         std::shared_ptr<Fleet> fleet);

  const std::shared_ptr<Turns> turns_;
  const std::shared_ptr<Fleet> fleet_;
  const Settings settings_;
  const std::filesystem::path folder_;
  const ModelConfig config_;
  const Tokenizer tokenizer_;
  const ChatLayout chat_;
  std::timed_mutex loading_;
  std::unique_ptr<Runner> runner_;
  std::optional<Digest> fingerprint_;
  AnswerMemory answers_;
};

}  // namespace spanwise
