#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "data/batch_writer.h"
#include "data/sampler.h"
#include "data/slot.h"
#include "tandem/data_loader.h"

namespace tandem::detail {

/// Worker threads that fill a ring of slots with the micro-batches that come next.
class Prefetcher {
 public:
  Prefetcher(WorldState& world, std::shared_ptr<const Dataset> dataset, const Sampler& sampler,
             const LoaderOptions& options, const std::optional<ProcessGroup>& context);
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// The micro-batch at `place`. Reading goes on from there.
  Delivery take(Sampler::Place place);
  /// Starts to read from `place`, unless that is under way.
  void seek(Sampler::Place place);

 private:
  struct Job {
    Sampler::Place place;
    std::int64_t rows;
    std::unique_ptr<Slot> slot;
    std::int64_t claimed = 0;
    std::int64_t done = 0;
    bool wanted = true;
    Delivery delivery;
    /// That of the first row that failed, whichever thread met it.
    std::exception_ptr error;
    std::int64_t error_row = 0;
  };

  void stop() noexcept;
  void await_first_job(std::unique_lock<std::mutex>& lock);
  void fill_queue();
  std::unique_ptr<Slot> make_slot() const;
  std::unique_ptr<Slot> free_slot();
  void work();
  /// Reads some rows of the earliest job that has any left, and says whether there was one.
  bool read_some(std::unique_lock<std::mutex>& lock);

  WorldState& world_;
  BatchWriter writer_;
  Sampler sampler_;
  std::size_t depth_;
  std::int64_t rows_per_claim_;

  // Used only by the thread that takes batches.
  Sampler::Place next_place_;
  std::deque<std::unique_ptr<Slot>> delivered_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable progressed_;
  std::list<Job> jobs_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace tandem::detail
