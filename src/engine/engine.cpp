#include "engine/engine.h"

#include <cstdio>

#include "base/error.h"
#include "base/stopwatch.h"
#include "engine/fingerprint.h"
#include "engine/memory_plan.h"
#include "engine/runner.h"

namespace spanwise {

Engine::Engine(const Settings& settings, std::filesystem::path folder, std::shared_ptr<Turns> turns,
               std::shared_ptr<Fleet> fleet)
    : turns_(std::move(turns)),
      fleet_(std::move(fleet)),
      settings_(Resolve(settings, folder)),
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

std::unique_ptr<Engine> Engine::Remote(const std::shared_ptr<Fleet>& fleet, const Poll& poll) {
  const ServedModel& model = fleet->model();
  const Settings settings = {
      .model = model.name, .device = "cpu", .step_tokens = model.step_tokens};
  std::unique_ptr<Engine> engine;
  fleet->WithFiles(poll, [&](const std::filesystem::path& folder) {
    engine.reset(new Engine(settings, folder, nullptr, fleet));
  });
  engine->fingerprint_ = model.fingerprint;
  return engine;
}

Engine::~Engine() = default;

CostModel Engine::Cost() const {
  if (!fleet_) return MeasureCost(config_, *NewBackend(settings_));
  CostModel::Machine all = fleet_->model().machine;
  for (double* peak : {&all.peaks.products, &all.peaks.attention, &all.peaks.bandwidth})
    *peak *= servers();
  return {config_, all};
}

double Engine::Load(const Poll& poll) {
  const auto lock = LockPolling(loading_, poll);
  if (runner_) return 0;
  if (fleet_)
    throw Error("This needs the model in the process, and cannot go through an endpoint.");
  const Stopwatch watch;
  ModelConfig config = config_;
  config.end_tokens.push_back(chat_.end_of_turn());
  if (settings_.kv_disk > 0 && !fingerprint_) {
    fingerprint_ = TakeFingerprint(settings_, folder_, poll);
  }
  runner_ = std::make_unique<Runner>(settings_, std::move(config), folder_,
                                     fingerprint_.value_or(Digest{}), turns_, poll);
  if (settings_.device == "auto" && HasGpuDriver()) {
    std::fputs("Note: the model runs on the CPU. To try this machine's GPU, set device=cuda.\n",
               stderr);
  }
  return watch.Seconds();
}

Settings Engine::Resolve(Settings settings, const std::filesystem::path& folder) {
  const bool wants_cpu = settings.precision == Precision::kInt8 ||
                         settings.precision == Precision::kF32 || settings.kernels != "auto";
  if (settings.device == "auto" && !wants_cpu && HasGpuDriver() &&
      HasProvenGpu(AttentionShapeOf(ReadModelConfig(folder)))) {
    settings.device = "cuda";
  }
  return settings.Resolved();
}

Digest Engine::Fingerprint(const Poll& poll) {
  const auto lock = LockPolling(loading_, poll);
  if (!fingerprint_) fingerprint_ = TakeFingerprint(settings_, folder_, poll);
  return *fingerprint_;
}

bool Engine::HasOnDisk(std::span<const Token> tokens, const Poll& poll) {
  if (settings_.kv_disk == 0 || !HasWeightFiles(folder_)) return false;
  return DiskTier(settings_.query.CacheFolder(), settings_.kv_disk, Fingerprint(poll), {})
      .Has(tokens);
}

int Engine::Pages(const Poll& poll) {
  const auto lock = LockPolling(loading_, poll);
  if (runner_) return runner_->forest().capacity();
  if (fleet_) return fleet_->model().pages;
  return PlanKvPages(settings_, config_, *NewBackend(settings_));
}

bool Engine::IsLoaded(const Poll& poll) {
  const auto lock = LockPolling(loading_, poll);
  return runner_ != nullptr;
}

Context Engine::Root(uint64_t tenant) const {
  return tenant == 0 ? runner().forest().Root() : runner().RootOf(tenant);
}

Runner& Engine::runner() const {
  if (!runner_)
    throw Error("The weights of ", settings_.model, " are not loaded: call Load first.");
  return *runner_;
}

}  // namespace spanwise
