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

constexpr auto kPeriod = 50ms;
constexpr auto kSuspicion = 1s;
// Longer than tandem::run takes to report a cause, so that the cause comes first.
constexpr auto kFarewellGrace = 4s;

Seconds inquiry_time(Seconds timeout) { return std::min<Seconds>(timeout / 4, 3s); }

std::string describe_error(int rank, const std::exception& error, const Journal& journal) {
  return concat("rank ", rank, ": ", error.what(), ". Its last operations: ", journal.last(4));
}

}  // namespace

Watchdog::Wait::Wait(Watchdog& watchdog, const std::string& operation) : watchdog_(watchdog) {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.host_ = {.operation = &operation, .since = Clock::now()};
}

Watchdog::Wait::~Wait() {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.host_ = {};
}

Watchdog::Excuse::Excuse(Watchdog& watchdog) : watchdog_(watchdog) {
  begin_counting_progress();
  ++watchdog_.excuses_;
}

Watchdog::Excuse::~Excuse() {
  end_counting_progress();
  --watchdog_.excuses_;
}

Watchdog::Watchdog(MPI_Comm parent, const Journal& journal, Seconds timeout)
    : group_(parent), journal_(journal), timeout_(timeout), thread_([this] { run(); }) {}

Watchdog::~Watchdog() { stop(); }

void Watchdog::watch(Communicator* communicator) {
  poller_ = {};
  if (communicator != nullptr) {
    poller_ = std::jthread(
        [this, communicator](const std::stop_token& stop) { follow(*communicator, stop); });
  }
  const std::scoped_lock lock(mutex_);
  collectives_.clear();
}

// Any call of CUDA or NCCL may wait for a lock that a stuck call holds, so this has its own thread.
void Watchdog::follow(Communicator& communicator, const std::stop_token& stop) try {
  Deadline deadline(lenient(2 * timeout_), concat("rank ", group_.rank()), "its device to answer");
  for (std::uint64_t known = 0; sleep_unless_stopped(stop, kPeriod); deadline.renew()) {
    const auto finished = communicator.poll();
    const std::scoped_lock lock(mutex_);
    for (; known < finished; ++known) {
      if (!collectives_.empty()) collectives_.pop_front();
      collective_since_ = Clock::now();
    }
  }
} catch (const std::exception& error) {
  if (!stop.stop_requested()) abort_job(describe_error(group_.rank(), error, journal_));
}

void Watchdog::expect(const std::string& operation) {
  const std::scoped_lock lock(mutex_);
  if (collectives_.empty()) collective_since_ = Clock::now();
  collectives_.push_back(&operation);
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
  const auto read_mail = [&] {
    exchange_messages(false);
    if (Clock::now() - start > timeout_) {
      abort_job(concat("rank ", group_.rank(), ": another rank stalled while the world closed"));
    }
    return false;
  };
  for (; !outbox_.empty(); std::this_thread::sleep_for(1ms)) read_mail();
  MPI_Request barrier = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(group_.comm(), &barrier), "MPI_Ibarrier");
  await({&barrier, 1}, read_mail);
  group_.close();
}

void Watchdog::abandon() noexcept {
  poller_.request_stop();  // it may be stuck, and what it uses is never destroyed
  stop();
  if (group_.size() == 1) return;
  // An empty message leaves at once and needs no buffer.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(nullptr, 0, MPI_BYTE, next_rank(), static_cast<int>(Tag::kFarewell), group_.comm(),
            &request);
  MPI_Request_free(&request);
}

void Watchdog::run() {
  try {
    // Its calls of MPI could still wait for a lock that another thread holds.
    Deadline deadline(lenient(2 * timeout_), concat("rank ", group_.rank()), "MPI to answer");
    auto progress = progress_count();
    auto last_round = Clock::now();
    auto resumed_at = last_round;
    for (;; deadline.renew()) {
      {
        std::unique_lock lock(mutex_);
        if (wake_.wait_for(lock, kPeriod, [this] { return stopping_; })) return;
      }
      exchange_messages(true);
      const auto now = Clock::now();
      // The process has been suspended, and its calls get their time anew.
      if (now - std::exchange(last_round, now) > timeout_ / 2) resumed_at = now;
      const bool is_excused = excuses_ > 0;  // first, so that the count includes its start
      if (const auto count = progress_count(); count != std::exchange(progress, count)) {
        excused_at_ = now;
        owes_excuse_ = true;
      }
      spread_excuse();
      check_disk(is_excused, std::max(excused_at_, resumed_at));
      if (const auto waiting = longest_wait()) act_on(*waiting);
      if (farewell_ && Clock::now() - farewell_->second > kFarewellGrace) {
        abort_job(
            concat("rank ", farewell_->first, " left the job after an error; see its output"));
      }
    }
  } catch (const std::exception& error) {
    abort_job(describe_error(group_.rank(), error, journal_));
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
void Watchdog::check_disk(bool is_excused, Clock::time_point moved_at) const {
  const auto call = oldest_disk_call();
  const auto now = Clock::now();
  const bool call_is_stuck = call && now - std::max(call->since, moved_at) > timeout_;
  if (!call_is_stuck && (!is_excused || now - moved_at <= lenient(timeout_))) return;
  abort_job(concat("timeout: rank ", group_.rank(), " waited ",
                   (call_is_stuck ? timeout_ : lenient(timeout_)).count(), " s for ",
                   call_is_stuck ? call->awaited : "its disk or device",
                   ", and no bytes moved. Its last operations: ", journal_.last(4),
                   ". If such a pause is normal, raise the timeout"));
}

// Through rank 0, so that the messages stay in proportion to the ranks.
void Watchdog::spread_excuse() {
  if (!owes_excuse_ || Clock::now() - excuse_sent_at_ < timeout_ / 8) return;
  owes_excuse_ = false;
  excuse_sent_at_ = Clock::now();
  if (group_.rank() != 0) send(Tag::kExcuse, 0, "");
  for (int rank = 1; group_.rank() == 0 && rank < group_.size(); ++rank)
    send(Tag::kExcuse, rank, "");
}

void Watchdog::act_on(Waiting waiting) {
  waiting.since = std::max(waiting.since, excused_at_);
  const auto now = Clock::now();
  const auto waited = now - waiting.since;
  if (group_.size() > 1 && waited > kSuspicion && now >= next_journal_) {
    send(Tag::kJournal, next_rank(), journal_.serialize());
    next_journal_ = now + std::min<Clock::duration>(waited / 2, 10s);
  }

  // One report is enough: leave it to a rank that asked first, or at the same time and is lower.
  const bool asking = asked_about_ == waiting.since;
  if (questioned_at_ && now - *questioned_at_ > 2 * inquiry_time(timeout_) + 1s)
    questioned_at_.reset();
  if (questioned_at_ && (!asking || lowest_asker_ < group_.rank())) return;

  if (!asking && waited > timeout_ - inquiry_time(timeout_)) {
    asked_about_ = waiting.since;
    asked_at_ = now;
    answers_.clear();
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank != group_.rank()) send(Tag::kQuestion, rank, "");
    }
  } else if (asking && now - asked_at_ > inquiry_time(timeout_) - kPeriod) {
    // Counted from the question, so that a job that was suspended gets time to go on.
    abort_job(verdict(waiting));
  }
}

// Nothing, if this rank only waits for others.
std::string Watchdog::own_answer() {
  const auto call = oldest_disk_call();
  if (call && Clock::now() - call->since > timeout_ / 2) return "is waiting for " + call->awaited;
  return longest_wait() ? "" : concat("has not moved on from '", journal_.last(1), "'");
}

void Watchdog::on_message(Tag tag, int source, const std::string& text) {
  switch (tag) {
    case Tag::kJournal:
      if (const auto difference = journal_.compare(text)) {
        // Several ranks may see it at once. The lowest reports; the job is gone before the rest do.
        std::this_thread::sleep_for(std::min(group_.rank(), 3) * 200ms);
        abort_job(describe(*difference, group_.rank(), source));
      }
      break;
    case Tag::kQuestion: {
      if (!questioned_at_) {
        const auto line = concat("rank ", group_.rank(), "'s last operations: ", journal_.last(8));
        attempt(0s, [line] { log::warning(line); });
      }
      lowest_asker_ = questioned_at_ ? std::min(lowest_asker_, source) : source;
      questioned_at_ = Clock::now();
      send(Tag::kAnswer, source, own_answer());
      break;
    }
    case Tag::kAnswer: answers_[source] = text; break;
    case Tag::kFarewell: farewell_.emplace(source, Clock::now()); break;
    case Tag::kExcuse:
      excused_at_ = Clock::now();
      if (group_.rank() == 0) owes_excuse_ = true;
      break;
  }
}

std::string Watchdog::verdict(const Waiting& waiting) const {
  constexpr int kMostNamed = 8;
  std::string culprits;
  int count = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const auto answer = answers_.find(rank);
    const bool silent = answer == answers_.end();
    if (rank == group_.rank() || (!silent && answer->second.empty())) continue;
    if (++count > kMostNamed) continue;
    culprits += silent ? concat("rank ", rank, " does not answer (frozen, dead or cut off). ")
                       : concat("rank ", rank, " ", answer->second, ". ");
  }
  if (count > kMostNamed) culprits += concat(count - kMostNamed, " more ranks are behind. ");
  if (count == 0) culprits = "all ranks are waiting, so suspect the network or a device. ";
  return concat("timeout: ", culprits, "Rank ", group_.rank(), " waited ", timeout_.count(),
                " s for '", *waiting.operation, "'; its last operations: ", journal_.last(8),
                ". If such a pause is normal, raise the timeout");
}

void Watchdog::send(Tag tag, int rank, std::string text) {
  auto& message = outbox_.emplace_back(Message{.text = std::move(text)});
  check_mpi(MPI_Issend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, rank,
                       static_cast<int>(tag), group_.comm(), &message.request),
            "MPI_Issend");
}

void Watchdog::exchange_messages(bool react) {
  while (true) {
    int found = 0;
    MPI_Status status;
    // Open MPI's probe looks first and takes in new messages afterwards.
    for (int look = 0; look < 2 && found == 0; ++look) {
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, group_.comm(), &found, &status),
                "MPI_Iprobe");
    }
    if (found == 0) break;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::string text(bytes, '\0');
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(text.data(), bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG,
                        group_.comm(), &request),
              "MPI_Irecv");
    const auto start = Clock::now();
    if (!await({&request, 1}, [&] { return Clock::now() - start > timeout_; })) {
      abort_job(concat("timeout: rank ", status.MPI_SOURCE, " froze while sending a message"));
    }
    if (react) on_message(static_cast<Tag>(status.MPI_TAG), status.MPI_SOURCE, text);
  }
  outbox_.remove_if([](Message& message) {
    int done = 0;
    check_mpi(MPI_Test(&message.request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  });
}

}  // namespace tandem::detail
