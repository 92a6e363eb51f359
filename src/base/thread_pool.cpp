#include "base/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/error.h"

namespace spanwise {
namespace {

// Longer than the gap between two steps, so that workers sleep only when the engine is idle.
constexpr auto kWakefulness = std::chrono::milliseconds(2);

// Watches `ready` for a moment, then offers the core to other threads.
template <class Ready>
bool Spin(const Ready& ready) {
  for (int i = 0; i < 2000; ++i) {
    if (ready()) return true;
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back(&ThreadPool::Serve, this, i);
  } catch (const std::system_error& error) {
    Stop();
    throw Error("Cannot start ", threads, " threads: ", error.what(),
                ". Lower the setting threads.");
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Dispatch(int tasks, const void* body, Call call) {
  if (tasks == 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_ = tasks;
  const auto start = [&](int64_t thread) { return static_cast<int32_t>(thread * tasks / size()); };
  for (int i = 0; i < size(); ++i) {
    shares_[i].range.store({start(i), start(i + 1)}, std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  Work(0);
  while (!Spin([&] { return unfinished_ == 0; })) {
  }
}

void ThreadPool::Serve(int thread) {
  for (int seen = 0; !stopping_;) {
    const auto bedtime = std::chrono::steady_clock::now() + kWakefulness;
    while (!Spin([&] { return round_ != seen; })) {
      if (std::chrono::steady_clock::now() > bedtime) round_.wait(seen);
    }
    seen = round_;
    Work(thread);
  }
}

void ThreadPool::Work(int thread) {
  int finished = 0;
  for (int step = 0; step < size(); ++step) {
    const bool own = step == 0;
    std::atomic<Range>& share = shares_[(thread + step) % size()].range;
    for (Range range = share; range.next < range.end;) {
      const Range rest = own ? Range{range.next + 1, range.end} : Range{range.next, range.end - 1};
      if (!share.compare_exchange_weak(range, rest)) continue;
      call_(body_, own ? range.next : rest.end, thread);
      ++finished;
      range = share;
    }
  }
  if (finished > 0) unfinished_ -= finished;
}

}  // namespace spanwise
