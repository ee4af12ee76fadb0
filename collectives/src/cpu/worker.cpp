#include "cpu/worker.h"

#include <algorithm>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {

Worker::Worker() : thread_([this] { run(); }) {}

Worker::~Worker() { stop(); }

void Worker::submit(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++submitted_;
  }
  has_work_.notify_one();
}

std::uint64_t Worker::submitted() const {
  const std::scoped_lock lock(mutex_);
  return submitted_;
}

std::uint64_t Worker::finished() const {
  const std::scoped_lock lock(mutex_);
  return finished_;
}

void Worker::wait(std::uint64_t count) {
  std::unique_lock lock(mutex_);
  if (finished_ < count) {
    awaited_ = std::max(awaited_, count);
    has_work_.notify_one();
  }
  progressed_.wait(lock, [&] { return finished_ >= count || error_ || stopping_; });
  if (finished_ >= count) return;
  if (error_) std::rethrow_exception(error_);
  throw Error("[World] the communication stream has been stopped");
}

bool Worker::sleep_unless_awaited(std::chrono::nanoseconds time) {
  std::unique_lock lock(mutex_);
  return !has_work_.wait_for(lock, time, [this] { return stopping_ || awaited_ > finished_; });
}

void Worker::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  progressed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (!error_) {
    has_work_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (stopping_) return;
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exception_ptr error;
    try {
      task();
    } catch (...) {
      error = std::current_exception();
    }
    task = nullptr;  // so that what it holds is free before anybody hears of its end
    lock.lock();
    error_ = error;
    if (!error_) ++finished_;
    progressed_.notify_all();
  }
}

}  // namespace tandem::detail
