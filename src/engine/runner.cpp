#include "engine/runner.h"

#include <algorithm>

#include "engine/memory_plan.h"
#include "model/device_check.h"

namespace spanwise {

Runner::Runner(const Settings& settings, ModelConfig config, const std::filesystem::path& folder,
               const Digest& fingerprint, std::shared_ptr<Turns> turns, const Poll& poll)
    : turns_(settings.Gpu() ? std::make_shared<Turns>() : std::move(turns)),
      config_(std::move(config)),
      backend_(NewCheckedBackend(settings, config_)),
      checkpoint_(folder),
      pages_(PlanKvPages(settings, config_, *backend_)),
      transformer_(config_, *backend_,
                   LoadWeights(config_, checkpoint_, *backend_, poll, CopiesEmbedding(settings)),
                   {settings.step_tokens, pages_}),
      cost_(MeasureCost(config_, *backend_)),
      forest_(std::make_shared<Forest>(pages_, cost_.Parity())),
      disk_(OpenDisk(settings, fingerprint)),
      scheduler_(*forest_, cost_,
                 {settings.step_tokens, config_.context_length, config_.end_tokens,
                  settings.is_shared ? pages_ / 8 : 0},
                 disk_.get()),
      thread_(&Runner::Run, this) {}

Runner::~Runner() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

std::unique_ptr<DiskTier> Runner::OpenDisk(const Settings& settings, const Digest& fingerprint) {
  if (settings.kv_disk == 0) return nullptr;
  return std::make_unique<DiskTier>(
      settings.query.CacheFolder(), settings.kv_disk, fingerprint,
      DiskTier::Pages{
          backend_->BytesPerPage(AttentionShapeOf(config_)),
          [this](auto pages, auto bytes) { backend_->ExportKv(transformer_.kv(), pages, bytes); },
          [this](auto bytes, auto pages) { backend_->ImportKv(bytes, pages, transformer_.kv()); }});
}

void Runner::Submit(std::vector<Job> jobs, const std::shared_ptr<Mailbox>& mailbox) {
  const std::lock_guard lock(mutex_);
  for (Job& job : jobs) inbox_.emplace_back(std::move(job), mailbox);
  if (mailbox->tally().is_urgent()) has_urgent_mail_ = true;
  wake_.notify_one();
}

Context Runner::RootOf(uint64_t tenant) {
  const std::lock_guard lock(mutex_);
  if (!roots_.contains(tenant)) roots_.emplace(tenant, forest_->PrivateRoot());
  return roots_.at(tenant);
}

void Runner::Run() {
  for (bool idle = true; Receive(idle);) {
    try {
      const auto is_urgent = [this, has_urgent = scheduler_.HasUrgent()] {
        return has_urgent || has_urgent_mail_;
      };
      const Turns::Turn turn(*turns_, {this, is_urgent});
      // Jobs may have come during the wait.
      if (Receive(false)) idle = TakeStep(turn);
    } catch (const std::exception&) {
      scheduler_.Fail(std::current_exception());
      idle = false;
    }
  }
}

bool Runner::TakeStep(const Turns::Turn& turn) {
  const Step step = scheduler_.Plan(turn.is_crowded());
  waiting_ = scheduler_.waiting();
  running_ = scheduler_.running();
  const auto unwanted = [&] {
    return stopping_ || (step.yields && (has_urgent_mail_ || turn.ShouldYield())) ||
           scheduler_.Unwanted();
  };
  if (StepFuture result = transformer_.Forward(step.batch, unwanted)) {
    scheduler_.Launch(std::move(result));
  } else {
    scheduler_.Abandon();
  }
  // A device that runs behind has this step to go on with while the next is planned.
  const size_t ahead = backend_->RunsBehind() && !step.idle ? 1 : 0;
  while (scheduler_.launched() > ahead) scheduler_.Commit();
  return step.idle;
}

bool Runner::Receive(bool wait) {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return !wait || stopping_ || !inbox_.empty(); });
  for (auto& [job, mailbox] : inbox_) scheduler_.Add(std::move(job), std::move(mailbox));
  waiting_ += inbox_.size();
  inbox_.clear();
  has_urgent_mail_ = false;
  return !stopping_;
}

}  // namespace spanwise
