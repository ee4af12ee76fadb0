#include "checkpoint/staging.h"

#include <algorithm>
#include <chrono>
#include <exception>

#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kRoomToGrow = 1 << 16;  // for tracked strings
// Leaves the driver's lock free for three quarters of the time, so that launches can catch up.
constexpr int kPausePerPinning = 3;

}  // namespace

Staging::~Staging() {
  stop();
  if (thread_.joinable()) thread_.join();
}

void Staging::pin_ahead(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes <= wanted_) return;
  wanted_ = bytes;
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  wake_.notify_one();
}

void Staging::stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  wake_.notify_one();
}

void Staging::run() try {
  using std::chrono::steady_clock;
  backend_.enter_thread();
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto goal = wanted_;
    lock.unlock();
    const auto start = steady_clock::now();
    const bool grew = grow_towards(goal);
    const auto pause = kPausePerPinning * (steady_clock::now() - start);
    lock.lock();
    if (grew) {
      wake_.wait_for(lock, pause, [this] { return stopping_; });
    } else {
      wake_.wait(lock, [&] { return stopping_ || wanted_ > goal; });
    }
  }
} catch (const std::exception& error) {
  log::warning(concat("[Checkpoints] cannot pin host memory ahead of the first save, which will ",
                      "try again: ", error.what()));
}

bool Staging::grow_towards(std::int64_t bytes) {
  const std::scoped_lock lock(blocks_mutex_);
  if (pinned_ >= bytes) return false;
  const auto size = std::min(kLargestBlock, (bytes - pinned_ + kRoomToGrow) / 64 * 64);
  blocks_.push_back({backend_.allocate_pinned(size), size});
  pinned_ += size;
  return true;
}

std::vector<std::span<char>> Staging::reserve(std::int64_t bytes) {
  try {
    while (grow_towards(bytes)) {
    }
  } catch (const std::exception& error) {
    throw Error("cannot get ", (bytes >> 20) + 1, " MiB of host memory for this rank's share (",
                error.what(), "); free some, or spread the shards over more hosts");
  }
  const std::scoped_lock lock(blocks_mutex_);
  std::vector<std::span<char>> room;
  for (auto block = blocks_.begin(); bytes > 0; bytes -= block->bytes, ++block)
    room.emplace_back(static_cast<char*>(block->memory.get()), std::min(bytes, block->bytes));
  return room;
}

}  // namespace tandem::detail
