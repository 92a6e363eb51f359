#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace spanwise {

// Threads for short parallel loops. One thread at a time may call Run.
class ThreadPool {
 public:
  // `threads` counts the caller of Run.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) once for each task in [0, tasks), and returns when all have ended.
  // Each thread works through its own consecutive share, so that its reads stay sequential, then
  // takes from the ends of the others'. A thread that the system does not run holds nobody up.
  // `body` must not throw.
  template <class Body>
  void Run(int tasks, const Body& body) {
    Dispatch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct Range {
    int32_t next;
    int32_t end;
  };
  struct alignas(64) Share {
    std::atomic<Range> range;
  };

  void Dispatch(int tasks, const void* body, Call call);
  void Serve(int thread);
  void Work(int thread);
  void Stop();

  std::vector<Share> shares_;
  // Read only by a thread that has claimed a task, which orders them after Dispatch's writes.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> round_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace spanwise
