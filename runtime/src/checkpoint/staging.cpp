#include "checkpoint/staging.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>

#include "device/available_memory.h"
#include "io/text.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kRoomToGrow = 1 << 16;  // for tracked strings
// Leaves the driver's lock free for three quarters of the time, so that launches can catch up.
constexpr int kPausePerPinning = 3;
// Of the host's available memory. The rest is for training, and for the pages that are written.
constexpr double kUsablePart = 0.9;
constexpr std::int64_t kTransferBlock = 4 << 20;

}  // namespace

Staging::Staging(WorldState& world, std::filesystem::path system_root)
    : backend_(world.backend()),
      ranks_of_host_(world.placement().local_size),
      system_root_(std::move(system_root)) {}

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
    check_room_for(goal);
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

// An allocation succeeds even if using it then gets the job killed.
void Staging::check_room_for(std::int64_t bytes) {
  const std::scoped_lock lock(blocks_mutex_);
  if (pinned_ >= bytes) return;
  const auto available = available_memory(system_root_);
  const auto left = static_cast<double>(available.bytes);
  if (static_cast<double>(bytes - pinned_) * ranks_of_host_ <= kUsablePart * left) return;
  throw Error(available.limit, " leaves ", format_bytes(left), " for ", ranks_of_host_, " rank(s)");
}

bool Staging::grow_towards(std::int64_t bytes) {
  const std::scoped_lock lock(blocks_mutex_);
  if (pinned_ >= bytes) return false;
  const auto size = std::min(kLargestBlock, (bytes - pinned_ + kRoomToGrow) / 64 * 64);
  blocks_.push_back({backend_.allocate_pinned(size), size});
  pinned_ += size;
  return true;
}

std::optional<std::vector<std::span<char>>> Staging::reserve(std::int64_t bytes) {
  try {
    check_room_for(bytes);
    while (grow_towards(bytes)) {
    }
  } catch (const std::exception& error) {
    stop();
    if (thread_.joinable()) thread_.join();
    if (blocks_.size() > 1) blocks_.resize(1);
    pinned_ = blocks_.empty() ? 0 : blocks_.front().bytes;
    if (!std::exchange(has_warned_, true)) {
      log::warning(concat("[Checkpoints] cannot get ", (bytes >> 20) + 1,
                          " MiB of host memory for a snapshot (", error.what(),
                          "), so training waits while this rank's share is written"));
    }
    return std::nullopt;
  }
  const std::scoped_lock lock(blocks_mutex_);
  std::vector<std::span<char>> room;
  for (auto block = blocks_.begin(); bytes > 0; bytes -= block->bytes, ++block)
    room.emplace_back(static_cast<char*>(block->memory.get()), std::min(bytes, block->bytes));
  return room;
}

std::span<char> Staging::transfer_block() {
  try {
    if (blocks_.empty() || blocks_.front().bytes < kTransferBlock) {
      blocks_ = {{backend_.allocate_pinned(kTransferBlock), kTransferBlock}};
      pinned_ = kTransferBlock;
    }
    return {static_cast<char*>(blocks_.front().memory.get()), kTransferBlock};
  } catch (const std::exception&) {
    pageable_.resize(kTransferBlock);
    return pageable_;
  }
}

}  // namespace tandem::detail
