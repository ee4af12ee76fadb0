#include "watchdog.h"

#include <algorithm>
#include <utility>

#include "deadline.h"
#include "progress.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchPeriod = 50ms;
constexpr auto kCompareJournalsAfter = 1s;
// Longer than tandem::run takes to report a cause, so that the cause comes first.
constexpr auto kLeavingGrace = 4s;

Seconds status_time(Seconds timeout) { return std::min<Seconds>(timeout / 4, 3s); }

/// Such as "is waiting for its disk to write 'file'"; empty unless that has taken long.
std::string disk_status(Seconds timeout) {
  const auto call = oldest_disk_call();
  return call && Clock::now() - call->since > timeout / 2 ? "is waiting for " + call->awaited : "";
}

std::string describe_error(int rank, const std::exception& error, const Journal& journal) {
  return concat("rank ", rank, ": ", error.what(), ". Its last operations: ", journal.last(4));
}

}  // namespace

Watchdog::Wait::Wait(Watchdog& watchdog, const std::string& operation, Awaited awaited)
    : watchdog_(watchdog) {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.host_ = {.operation = &operation, .since = Clock::now(), .awaited = awaited};
}

Watchdog::Wait::~Wait() {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.host_ = {};
}

Watchdog::Pause::Pause(Watchdog& watchdog) : watchdog_(watchdog) {
  begin_counting_progress();
  ++watchdog_.pauses_;
}

Watchdog::Pause::~Pause() {
  end_counting_progress();
  --watchdog_.pauses_;
}

Watchdog::Watchdog(MPI_Comm parent, const Journal& journal, Seconds timeout)
    : mpi_(parent), journal_(journal), timeout_(timeout), thread_([this] { run(); }) {}

Watchdog::~Watchdog() { stop(); }

void Watchdog::watch(Communicator* communicator) {
  poller_ = {};
  if (communicator != nullptr) {
    poller_ = std::jthread(
        [this, communicator](const std::stop_token& stop) { poll_device(*communicator, stop); });
  }
  const std::scoped_lock lock(mutex_);
  collectives_.clear();
}

// Any call of CUDA or NCCL may wait for a lock that a stuck call holds, so this has its own thread.
void Watchdog::poll_device(Communicator& communicator, const std::stop_token& stop) try {
  Deadline deadline(lenient(2 * timeout_), concat("rank ", mpi_.rank()), "its device to answer");
  for (std::uint64_t known = 0; sleep_unless_stopped(stop, kWatchPeriod); deadline.renew()) {
    const auto finished = communicator.poll();
    const std::scoped_lock lock(mutex_);
    launched_ = communicator.launched();
    for (; known < finished; ++known) {
      if (!collectives_.empty()) collectives_.pop_front();
      collective_since_ = Clock::now();
    }
  }
} catch (const std::exception& error) {
  if (!stop.stop_requested()) abort_job(describe_error(mpi_.rank(), error, journal_));
}

void Watchdog::expect(const std::string& operation) {
  const std::scoped_lock lock(mutex_);
  if (collectives_.empty()) collective_since_ = Clock::now();
  collectives_.push_back(&operation);
  ++expected_;
}

void Watchdog::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  if (thread_.joinable()) thread_.join();
}

// No message may be in flight when the communicator is freed. Sends are synchronous, so a barrier
// that each rank enters once its own have arrived proves that.
void Watchdog::close() {
  stop();
  const auto start = Clock::now();
  const auto drain_messages = [&] {
    exchange_messages(false);
    if (Clock::now() - start > timeout_) {
      abort_job(concat("rank ", mpi_.rank(), ": another rank stalled while the world closed"));
    }
    return false;
  };
  for (; !outbox_.empty(); std::this_thread::sleep_for(1ms)) drain_messages();
  await_barrier(mpi_.comm(), drain_messages);
  mpi_.close();
}

void Watchdog::abandon() noexcept {
  poller_.request_stop();  // it may be stuck, and what it uses is never destroyed
  stop();
  if (mpi_.size() == 1) return;
  // An empty message leaves at once and needs no buffer.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(nullptr, 0, MPI_BYTE, next_rank(), static_cast<int>(Tag::kLeaving), mpi_.comm(),
            &request);
  MPI_Request_free(&request);
}

void Watchdog::run() {
  try {
    // Its calls of MPI could still wait for a lock that another thread holds.
    Deadline deadline(lenient(2 * timeout_), concat("rank ", mpi_.rank()), "MPI to answer");
    auto progress = progress_count();
    auto last_round = Clock::now();
    auto resumed_at = last_round;
    for (;; deadline.renew()) {
      {
        std::unique_lock lock(mutex_);
        if (wake_.wait_for(lock, kWatchPeriod, [this] { return stopping_; })) return;
      }
      exchange_messages(true);
      const auto now = Clock::now();
      // The process was suspended, so the clocks of its disk calls restart.
      if (now - std::exchange(last_round, now) > timeout_ / 2) resumed_at = now;
      const bool is_paused = pauses_ > 0;  // first, so that the count includes its start
      if (const auto count = progress_count(); count != std::exchange(progress, count)) {
        progress_at_ = now;
        has_unsent_progress_ = true;
      }
      broadcast_progress();
      check_disk(is_paused, std::max(progress_at_, resumed_at));
      if (const auto waiting = longest_wait()) check_wait(*waiting);
      if (leaving_ && Clock::now() - leaving_->second > kLeavingGrace) {
        abort_job(concat("rank ", leaving_->first, " left the job after an error; see its output"));
      }
    }
  } catch (const std::exception& error) {
    abort_job(describe_error(mpi_.rank(), error, journal_));
  }
}

std::optional<Watchdog::Waiting> Watchdog::longest_wait() {
  const std::scoped_lock lock(mutex_);
  if (!collectives_.empty() && (host_.operation == nullptr || collective_since_ < host_.since)) {
    return Waiting{.operation = collectives_.front(), .since = collective_since_};
  }
  return host_.operation != nullptr ? std::optional(host_) : std::nullopt;
}

// Any rank's progress counts, since one call may have to wait for the others' bytes.
void Watchdog::check_disk(bool is_paused, Clock::time_point last_progress) const {
  const auto call = oldest_disk_call();
  const auto now = Clock::now();
  const bool call_is_stuck = call && now - std::max(call->since, last_progress) > timeout_;
  if (!call_is_stuck && (!is_paused || now - last_progress <= lenient(timeout_))) return;
  abort_job(concat("timeout: rank ", mpi_.rank(), " waited ",
                   (call_is_stuck ? timeout_ : lenient(timeout_)).count(), " s for ",
                   call_is_stuck ? call->awaited : "its disk or device",
                   ", and no bytes moved. Its last operations: ", journal_.last(4),
                   ". If such a pause is normal, raise the timeout"));
}

// Through rank 0, so that the number of messages is linear in the ranks.
void Watchdog::broadcast_progress() {
  if (!has_unsent_progress_ || Clock::now() - progress_sent_at_ < timeout_ / 8) return;
  has_unsent_progress_ = false;
  progress_sent_at_ = Clock::now();
  if (mpi_.rank() != 0) send(Tag::kProgress, 0, "");
  for (int rank = 1; mpi_.rank() == 0 && rank < mpi_.size(); ++rank) send(Tag::kProgress, rank, "");
}

void Watchdog::check_wait(Waiting waiting) {
  waiting.since = std::max(waiting.since, progress_at_);
  const auto now = Clock::now();
  const auto waited = now - waiting.since;
  if (mpi_.size() > 1 && waited > kCompareJournalsAfter && now >= next_journal_) {
    send(Tag::kJournal, next_rank(), journal_.serialize());
    next_journal_ = now + std::min<Clock::duration>(waited / 2, 10s);
  }

  // One report is enough: leave it to a rank that asked first, or at the same time and is lower.
  const bool asking = asked_about_ == waiting.since;
  if (status_requested_at_ && now - *status_requested_at_ > 2 * status_time(timeout_) + 1s)
    status_requested_at_.reset();
  if (status_requested_at_ && (!asking || lowest_asker_ < mpi_.rank())) return;

  if (!asking && waited > timeout_ - status_time(timeout_)) {
    asked_about_ = waiting.since;
    asked_at_ = now;
    statuses_.clear();
    suspicions_.clear();
    for (int rank = 0; rank < mpi_.size(); ++rank) {
      if (rank != mpi_.rank()) send(Tag::kStatusRequest, rank, "");
    }
  } else if (asking && now - asked_at_ > status_time(timeout_) - kWatchPeriod) {
    // Counted from the question, so that a job that was suspended gets time to go on.
    abort_job(timeout_message(waiting));
  }
}

// Empty if this rank only waits for others.
std::string Watchdog::own_status() {
  if (auto status = disk_status(timeout_); !status.empty()) return status;
  return longest_wait() ? "" : concat("has not moved on from '", journal_.last(1), "'");
}

// How a rank that waits may itself be the cause; otherwise empty. A launch may also be waiting to
// connect to a rank that is behind, so this counts only if none is.
std::string Watchdog::own_suspicion() {
  const std::scoped_lock lock(mutex_);
  if (!collectives_.empty())
    return launched_ < expected_ ? concat("is stuck in launching '", *collectives_.back(), "'")
                                 : "";
  if (host_.awaited != Awaited::kDevice) return "";
  return concat("is waiting for its own device in '", *host_.operation, "'");
}

void Watchdog::on_message(Tag tag, int source, const std::string& text) {
  switch (tag) {
    case Tag::kJournal:
      if (const auto difference = journal_.compare(text)) {
        // Several ranks may see it at once. The lowest reports; the job is gone before the rest do.
        std::this_thread::sleep_for(std::min(mpi_.rank(), 3) * 200ms);
        abort_job(describe(*difference, mpi_.rank(), source));
      }
      break;
    case Tag::kStatusRequest: {
      if (!status_requested_at_) {
        const auto line = concat("rank ", mpi_.rank(), "'s last operations: ", journal_.last(8));
        run_with_timeout(0s, [line] { log::warning(line); });
      }
      lowest_asker_ = status_requested_at_ ? std::min(lowest_asker_, source) : source;
      status_requested_at_ = Clock::now();
      if (auto own = own_suspicion(); !own.empty()) send(Tag::kSuspicion, source, std::move(own));
      send(Tag::kStatus, source, own_status());
      break;
    }
    case Tag::kStatus: statuses_[source] = text; break;
    case Tag::kSuspicion: suspicions_[source] = text; break;
    case Tag::kLeaving: leaving_.emplace(source, Clock::now()); break;
    case Tag::kProgress:
      progress_at_ = Clock::now();
      if (mpi_.rank() == 0) has_unsent_progress_ = true;
      break;
  }
}

std::string Watchdog::timeout_message(const Waiting& waiting) {
  constexpr int kMostNamed = 8;
  std::string stalled;
  int count = 0;
  // This rank may be waiting for a thread of its own, whose disk call is not yet past the timeout.
  if (const auto status = disk_status(timeout_); !status.empty()) {
    stalled = concat("rank ", mpi_.rank(), " ", status, ". ");
    ++count;
  }
  for (int rank = 0; rank < mpi_.size(); ++rank) {
    const auto answer = statuses_.find(rank);
    const bool silent = answer == statuses_.end();
    if (rank == mpi_.rank() || (!silent && answer->second.empty())) continue;
    if (++count > kMostNamed) continue;
    stalled += silent ? concat("rank ", rank, " does not answer (frozen, dead or cut off). ")
                      : concat("rank ", rank, " ", answer->second, ". ");
  }
  if (count == 0) {
    if (auto own = own_suspicion(); !own.empty()) suspicions_[mpi_.rank()] = std::move(own);
    for (const auto& [rank, suspicion] : suspicions_) {
      if (++count <= kMostNamed) stalled += concat("rank ", rank, " ", suspicion, ". ");
    }
  }
  if (count > kMostNamed) stalled += concat(count - kMostNamed, " more ranks are behind. ");
  if (count == 0) stalled = "all ranks are waiting, so suspect the network or a device. ";
  return concat("timeout: ", stalled, "Rank ", mpi_.rank(), " waited ", timeout_.count(),
                " s for '", *waiting.operation, "'; its last operations: ", journal_.last(8),
                ". If such a pause is normal, raise the timeout");
}

void Watchdog::send(Tag tag, int rank, std::string text) {
  auto& message = outbox_.emplace_back(Message{.text = std::move(text)});
  check_mpi(MPI_Issend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, rank,
                       static_cast<int>(tag), mpi_.comm(), &message.request),
            "MPI_Issend");
}

void Watchdog::exchange_messages(bool handle) {
  while (true) {
    int found = 0;
    MPI_Status status;
    // Open MPI's probe looks first and takes in new messages afterwards.
    for (int look = 0; look < 2 && found == 0; ++look) {
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, mpi_.comm(), &found, &status),
                "MPI_Iprobe");
    }
    if (found == 0) break;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::string text(bytes, '\0');
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(text.data(), bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG,
                        mpi_.comm(), &request),
              "MPI_Irecv");
    const auto start = Clock::now();
    if (!await({&request, 1}, [&] { return Clock::now() - start > timeout_; })) {
      abort_job(concat("timeout: rank ", status.MPI_SOURCE, " froze while sending a message"));
    }
    if (handle) on_message(static_cast<Tag>(status.MPI_TAG), status.MPI_SOURCE, text);
  }
  outbox_.remove_if([](Message& message) {
    int done = 0;
    check_mpi(MPI_Test(&message.request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  });
}

}  // namespace tandem::detail
