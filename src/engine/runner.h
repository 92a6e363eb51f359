#pragma once

#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/poll.h"
#include "base/settings.h"
#include "engine/cost_model.h"
#include "engine/scheduler.h"
#include "engine/turns.h"
#include "kv/forest.h"
#include "model/checkpoint.h"
#include "model/transformer.h"

namespace spanwise {

// A loaded model, and the thread that takes jobs through it. Safe to share between threads.
class Runner {
 public:
  // `settings` must be resolved. `fingerprint` is the engine's, and is needed only with `kv_disk`.
  // On a CPU, each step waits for one of `turns`.
  Runner(const Settings& settings, ModelConfig config, const std::filesystem::path& folder,
         const Digest& fingerprint, std::shared_ptr<Turns> turns, const Poll& poll);
  ~Runner();

  Forest& forest() const { return *forest_; }
  const CostModel& cost() const { return cost_; }
  const Backend& backend() const { return *backend_; }

  void Submit(std::vector<Job> jobs, const std::shared_ptr<Mailbox>& mailbox);

  // The empty context of a tenant other than 0. It stays as long as this does.
  Context RootOf(uint64_t tenant);

  // Numbers of jobs, as of the last step.
  size_t waiting() const { return waiting_; }
  size_t running() const { return running_; }

 private:
  std::unique_ptr<DiskTier> OpenDisk(const Settings& settings, const Digest& fingerprint);
  void Run();
  // Returns whether no job is left.
  bool TakeStep(const Turns::Turn& turn);
  // Gives the scheduler the new jobs. Returns false when it is time to stop.
  bool Receive(bool wait);

  const std::shared_ptr<Turns> turns_;
  const ModelConfig config_;
  const std::unique_ptr<Backend> backend_;
  Checkpoint checkpoint_;
  const int pages_;
  Transformer transformer_;
  const CostModel cost_;
  const std::shared_ptr<Forest> forest_;
  const std::unique_ptr<DiskTier> disk_;
  Scheduler scheduler_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::pair<Job, std::shared_ptr<Mailbox>>> inbox_;
  std::map<uint64_t, Context> roots_;
  std::atomic<bool> has_urgent_mail_ = false;
  std::atomic<size_t> waiting_ = 0;
  std::atomic<size_t> running_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace spanwise
