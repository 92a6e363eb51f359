#include "engine/runner.h"

#include <algorithm>

#include "engine/memory_plan.h"

namespace spanwise {
namespace {

int PagesFor(const Settings& settings, const ModelConfig& config, const Backend& backend) {
  return PlanKvPages(settings,
                     {.weights = WeightBytes(config, backend),
                      .buffers = Transformer::BufferBytes(config, settings.step_tokens),
                      .page = backend.BytesPerPage(AttentionShapeOf(config))},
                     UsableMemory());
}

CostModel MeasureCost(const ModelConfig& config, Backend& backend) {
  // In proportion to the time that loading took: a tenth of a second for two billion weights.
  const double seconds = std::min(static_cast<double>(config.LayerWeights()) * 5e-11, 0.1);
  return {config,
          {backend.MeasurePeaks(seconds), backend.BytesPerWeight(),
           static_cast<double>(backend.BytesPerPage(AttentionShapeOf(config)))}};
}

}  // namespace

Runner::Runner(const Settings& settings, ModelConfig config, const std::filesystem::path& folder,
               const Poll& poll)
    : config_(std::move(config)),
      backend_(NewBackend(settings)),
      checkpoint_(folder),
      pages_(PagesFor(settings, config_, *backend_)),
      transformer_(config_, *backend_, LoadWeights(config_, checkpoint_, *backend_, poll),
                   {settings.step_tokens, pages_}),
      cost_(MeasureCost(config_, *backend_)),
      forest_(std::make_shared<Forest>(pages_, cost_.Parity())),
      scheduler_(*forest_, cost_,
                 {settings.step_tokens, config_.context_length, config_.end_tokens}),
      thread_(&Runner::Run, this) {}

Runner::~Runner() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Runner::Submit(std::vector<Job> jobs, const std::shared_ptr<Mailbox>& mailbox) {
  const std::lock_guard lock(mutex_);
  for (Job& job : jobs) inbox_.emplace_back(std::move(job), mailbox);
  wake_.notify_one();
}

void Runner::Run() {
  for (bool idle = true; Receive(idle);) {
    try {
      const Step step = scheduler_.Plan();
      idle = step.batch.tokens.empty();
      const auto unwanted = [&] { return stopping_ || scheduler_.Unwanted(); };
      if (!idle && transformer_.Forward(step.batch, unwanted)) {
        scheduler_.Commit(ReadOut(step.readouts));
      } else {
        scheduler_.Abandon();
      }
    } catch (const std::exception&) {
      scheduler_.Fail(std::current_exception());
      idle = false;
    }
  }
}

bool Runner::Receive(bool wait) {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return !wait || stopping_ || !inbox_.empty(); });
  for (auto& [job, mailbox] : inbox_) scheduler_.Add(std::move(job), std::move(mailbox));
  inbox_.clear();
  return !stopping_;
}

std::vector<std::vector<float>> Runner::ReadOut(std::span<const Readout> readouts) {
  std::vector<int> whole;
  for (const Readout& readout : readouts) {
    if (readout.tokens.empty()) whole.push_back(readout.read);
  }
  std::vector<std::vector<float>> vocabularies = transformer_.AllLogits(whole);
  std::vector<std::vector<float>> logits;
  for (auto next = vocabularies.begin(); const Readout& readout : readouts) {
    logits.push_back(readout.tokens.empty() ? std::move(*next++)
                                            : transformer_.Logits(readout.read, readout.tokens));
  }
  return logits;
}

}  // namespace spanwise
