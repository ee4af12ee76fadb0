#include "data/prefetcher.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "data/source_error.h"

// Weak, since it comes from whichever OpenMP runtime libtorch has loaded, if any.
extern "C" [[gnu::weak]] void omp_set_num_threads(int);

namespace tandem::detail {
namespace {

// If the user holds more slots than this plus a whole step's, the oldest is no longer tracked.
constexpr std::size_t kMostHeld = 16;

// Without this, every worker would start a team of threads as large as compute's.
void compute_on_this_thread_alone() {
  at::get_num_threads();  // lets libtorch set its default first
  if (omp_set_num_threads != nullptr) omp_set_num_threads(1);
}

}  // namespace

Prefetcher::Prefetcher(WorldState& world, std::shared_ptr<const Dataset> dataset,
                       const Sampler& sampler, const LoaderOptions& options,
                       const std::optional<ProcessGroup>& context)
    : world_(world),
      writer_(std::move(dataset), sampler, options, context),
      sampler_(sampler),
      depth_(options.workers > 0 ? options.prefetch : 1),
      rows_per_claim_(std::max<std::int64_t>(1, sampler.micro_batch / (2 * options.workers + 1))) {
  // Two more than are being filled: the batch in use, and the last one, which may still be held.
  while (delivered_.size() < depth_ + 2) delivered_.push_back(make_slot());
  try {
    for (int i = 0; i < options.workers; ++i) workers_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Prefetcher::~Prefetcher() { stop(); }

void Prefetcher::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Prefetcher::seek(Sampler::Place place) {
  std::unique_lock lock(mutex_);
  const auto is_wanted = [&](const Job& job) {
    return job.place.step == place.step && job.place.number == place.number;
  };
  const auto wanted = std::ranges::find_if(jobs_, is_wanted);
  if (wanted == jobs_.end()) next_place_ = place;
  for (auto job = jobs_.begin(); job != wanted; ++job) {
    job->rows = job->claimed;
    job->wanted = false;
  }
  while (jobs_.begin() != wanted) {
    await_first_job(lock);
    delivered_.push_front(std::move(jobs_.front().slot));
    jobs_.pop_front();
  }
  lock.unlock();
  fill_queue();
}

// It cannot throw: stopping would wait for the worker that is stuck.
void Prefetcher::await_first_job(std::unique_lock<std::mutex>& lock) {
  const Job& job = jobs_.front();
  // In short waits, so that a suspension of the whole job counts as one of them.
  constexpr Seconds kSlice(0.25);
  for (Seconds waited{}; waited < world_.timeout(); waited += kSlice) {
    if (progressed_.wait_for(lock, kSlice, [&] { return job.done == job.rows; })) return;
  }
  abort_job(concat("timeout: rank ", world_.rank(), " waited ", world_.timeout().count(),
                   " s for its data set to read the step at position ", job.place.step));
}

void Prefetcher::fill_queue() {
  while (jobs_.size() < depth_) {  // only this thread adds and removes jobs
    Job job{.place = next_place_, .rows = sampler_.rows(next_place_), .slot = free_slot()};
    job.delivery.reports.resize(job.rows);
    next_place_ = sampler_.next(next_place_);
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    has_work_.notify_all();
  }
}

std::unique_ptr<Slot> Prefetcher::make_slot() const {
  return std::make_unique<Slot>(world_, writer_.layout(), sampler_.micro_batch,
                                /*delivers_whole_rows=*/sampler_.context_size == 1);
}

std::unique_ptr<Slot> Prefetcher::free_slot() {
  const auto idle =
      std::ranges::find_if(delivered_, [](const auto& slot) { return !slot->is_held(); });
  if (idle == delivered_.end()) {
    if (delivered_.size() > kMostHeld + sampler_.micro_batches(next_place_.step))
      delivered_.pop_front();
    return make_slot();
  }
  auto slot = std::move(*idle);
  delivered_.erase(idle);
  slot->release();
  return slot;
}

Delivery Prefetcher::take(Sampler::Place place) {
  seek(place);
  std::unique_lock lock(mutex_);
  while (workers_.empty() && read_some(lock)) {
  }
  await_first_job(lock);
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();

  auto& slot = *delivered_.emplace_back(std::move(job.slot));
  if (job.error) std::rethrow_exception(job.error);
  slot.deliver(job.delivery.batch);
  fill_queue();
  return std::move(job.delivery);
}

void Prefetcher::work() {
  loader_stop_flag = &stopping_;
  compute_on_this_thread_alone();
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!read_some(lock)) has_work_.wait(lock);
  }
}

bool Prefetcher::read_some(std::unique_lock<std::mutex>& lock) {
  const auto job =
      std::ranges::find_if(jobs_, [](const Job& each) { return each.claimed < each.rows; });
  if (job == jobs_.end()) return false;
  const std::int64_t begin = job->claimed;
  const std::int64_t end = job->claimed = std::min(job->rows, begin + rows_per_claim_);
  const auto run_unlocked = [&](const auto& action) {
    lock.unlock();
    auto& timeline = world_.timeline();
    const auto start = timeline.is_on() ? Timeline::now() : Stamp();
    std::exception_ptr error;
    try {
      action();
    } catch (...) {
      error = std::current_exception();
    }
    if (start)
      timeline.add({"load", "reading", timeline.lane_of_this_loader(), start, Timeline::now()});
    lock.lock();
    if (!error || (job->error && job->error_row < begin)) return;
    job->error = error;
    job->error_row = begin;
  };
  run_unlocked([&] {
    if (begin == 0) sampler_.read_ahead(job->place);
    world_.backend().enter_thread();
    // Polled, so that a device that is stuck cannot keep the loader from stopping.
    while (!stopping_ && !job->slot->is_writable())
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    writer_.read(job->place, begin, end, job->slot->host(), job->delivery.reports,
                 [this] { return stopping_.load(); });
  });
  if (job->done + end - begin == job->rows && job->wanted && !job->error && !stopping_) {
    run_unlocked([&] { writer_.finish(job->place, job->slot->host(), job->delivery); });
  }
  job->done += end - begin;
  if (job->done == job->rows) progressed_.notify_all();
  return true;
}

}  // namespace tandem::detail
