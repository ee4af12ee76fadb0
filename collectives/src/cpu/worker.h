#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace tandem::detail {

/// The CPU's communication stream: a thread that runs tasks in order, and sleeps when it has none.
/// After a task has thrown, no other runs, and whoever waits for it or a later one gets the error.
class Worker {
 public:
  Worker();
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  void submit(std::function<void()> task);
  /// The number of tasks submitted so far.
  std::uint64_t submitted() const;
  std::uint64_t finished() const;
  /// Returns when the first `count` tasks have run.
  void wait(std::uint64_t count);
  /// For a task: sleeps, but returns false as soon as a thread waits for it, or the worker stops.
  bool sleep_unless_awaited(std::chrono::nanoseconds time);

  /// Drops the queue and joins the thread. A task that can block must watch `stopping`.
  void stop() noexcept;
  bool stopping() const { return stopping_; }

 private:
  void run();

  mutable std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable progressed_;
  std::deque<std::function<void()>> tasks_;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t awaited_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace tandem::detail
