#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>

#include "backend.h"
#include "journal.h"
#include "mpi_calls.h"

namespace tandem::detail {

/// A thread that ends the job when it can no longer make progress, and says why.
///
/// A rank that has waited for a second sends its journal to the next rank, so that mismatched
/// collectives end the job at once. Shortly before the timeout it asks all ranks for their status.
///
/// The thread neither calls the device nor waits for the log: those may be what is stuck.
class Watchdog {
 public:
  enum class Awaited : std::uint8_t { kRanks, kDevice };

  /// While one exists, the host is waiting in `operation`.
  class Wait {
   public:
    Wait(Watchdog& watchdog, const std::string& operation, Awaited awaited = Awaited::kRanks);
    ~Wait();
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

   private:
    Watchdog& watchdog_;
  };

  /// Pauses the timeout of all ranks while this thread does long work, such as writing a
  /// checkpoint. The pause holds only while the work makes progress (progress.h); work that stalls
  /// still ends the job. It must not cover a wait for another rank.
  class Pause {
   public:
    explicit Pause(Watchdog& watchdog);
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Watchdog& watchdog_;
  };

  Watchdog(MPI_Comm parent, const Journal& journal, Seconds timeout);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Starts to poll a communicator for finished collectives, or with null stops.
  void watch(Communicator* communicator);
  /// Announces the communicator's next collective. `operation` must outlive the watchdog.
  void expect(const std::string& operation);

  /// Stops, together with all other ranks.
  void close();
  /// Stops alone, and tells the next rank that this one has failed.
  void abandon() noexcept;

 private:
  enum class Tag : std::uint8_t {
    kJournal,
    kStatusRequest,
    kStatus,
    kSuspicion,
    kLeaving,
    kProgress
  };
  struct Waiting {
    const std::string* operation = nullptr;
    Clock::time_point since{};
    Awaited awaited = Awaited::kRanks;
  };
  struct Message {
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void run();
  void stop();
  void poll_device(Communicator& communicator, const std::stop_token& stop);
  std::optional<Waiting> longest_wait();
  void check_disk(bool is_paused, Clock::time_point last_progress) const;
  void check_wait(Waiting waiting);
  void broadcast_progress();
  std::string own_status();
  std::string own_suspicion();
  void on_message(Tag tag, int source, const std::string& text);
  std::string timeout_message(const Waiting& waiting);
  void send(Tag tag, int rank, std::string text);
  void exchange_messages(bool handle);
  int next_rank() const { return (mpi_.rank() + 1) % mpi_.size(); }

  MpiComm mpi_;
  const Journal& journal_;
  const Seconds timeout_;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::deque<const std::string*> collectives_;
  Clock::time_point collective_since_;
  std::uint64_t expected_ = 0;
  std::uint64_t launched_ = 0;
  Waiting host_;
  std::atomic<int> pauses_ = 0;

  // Used only by the watchdog's thread.
  std::list<Message> outbox_;
  Clock::time_point next_journal_;
  Clock::time_point progress_at_;
  Clock::time_point progress_sent_at_;
  std::optional<Clock::time_point> asked_about_;  // the start of the wait that we asked about
  Clock::time_point asked_at_;
  std::map<int, std::string> statuses_;
  std::map<int, std::string> suspicions_;
  std::optional<Clock::time_point> status_requested_at_;
  int lowest_asker_ = 0;
  bool has_unsent_progress_ = false;
  std::optional<std::pair<int, Clock::time_point>> leaving_;
  std::thread thread_;
  std::jthread poller_;  // asks the communicator what has finished
};

}  // namespace tandem::detail
