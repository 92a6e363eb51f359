#include "engine/engine.h"

#include <chrono>

#include "base/error.h"
#include "engine/runner.h"

namespace spanwise {

Engine::Engine(Settings settings, std::filesystem::path folder)
    : settings_(std::move(settings)),
      folder_(std::move(folder)),
      config_(ReadModelConfig(folder_)),
      tokenizer_(folder_),
      chat_(folder_, tokenizer_) {
  if (tokenizer_.size() > config_.vocabulary) {
    throw Error(settings_.model, " is inconsistent: its tokenizer has ",
                FormatCount(tokenizer_.size()), " tokens and its config.json only ",
                FormatCount(config_.vocabulary), ".");
  }
}

Engine::~Engine() = default;

double Engine::Load(const Poll& poll) {
  using std::chrono::steady_clock;
  std::unique_lock lock(loading_, std::defer_lock);
  while (!lock.try_lock_for(std::chrono::milliseconds(50))) poll();
  if (runner_) return 0;
  const auto start = steady_clock::now();
  ModelConfig config = config_;
  config.end_tokens.push_back(chat_.end_of_turn());
  runner_ = std::make_unique<Runner>(settings_, std::move(config), folder_, poll);
  return std::chrono::duration<double>(steady_clock::now() - start).count();
}

Context Engine::Root() const { return runner().forest().Root(); }

Runner& Engine::runner() const {
  if (!runner_)
    throw Error("The weights of ", settings_.model, " are not loaded: call Load first.");
  return *runner_;
}

}  // namespace spanwise
