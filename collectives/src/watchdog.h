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
/// A rank that has waited for a second shows its journal to the next rank, so that ranks that went
/// different ways stop at once. Shortly before the timeout it asks all ranks what they are doing.
///
/// The thread neither calls the device nor waits for the log: those may be what is stuck.
class Watchdog {
 public:
  /// While one exists, the host is waiting for other ranks in `operation`.
  class Wait {
   public:
    Wait(Watchdog& watchdog, const std::string& operation);
    ~Wait();
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

   private:
    Watchdog& watchdog_;
  };

  /// While one exists, the progress of its thread restarts the timeout of every rank, and a lack
  /// of progress ends the job. It must not cover a wait for another rank.
  class Excuse {
   public:
    explicit Excuse(Watchdog& watchdog);
    ~Excuse();
    Excuse(const Excuse&) = delete;
    Excuse& operator=(const Excuse&) = delete;

   private:
    Watchdog& watchdog_;
  };

  Watchdog(MPI_Comm parent, const Journal& journal, Seconds timeout);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Starts, or with null stops, to follow a communicator's progress.
  void watch(Communicator* communicator);
  /// Announces the communicator's next collective. `operation` must outlive the watchdog.
  void expect(const std::string& operation);

  /// Stops, together with all other ranks.
  void close();
  /// Stops alone, and tells the next rank that this one has failed.
  void abandon() noexcept;

 private:
  enum class Tag : std::uint8_t { kJournal, kQuestion, kAnswer, kFarewell, kExcuse };
  struct Waiting {
    const std::string* operation = nullptr;
    Clock::time_point since{};
  };
  struct Message {
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void run();
  void stop();
  void follow(Communicator& communicator, const std::stop_token& stop);
  std::optional<Waiting> longest_wait();
  void check_disk(bool is_excused, Clock::time_point moved_at) const;
  void act_on(Waiting waiting);
  void spread_excuse();
  std::string own_answer();
  void on_message(Tag tag, int source, const std::string& text);
  std::string verdict(const Waiting& waiting) const;
  void send(Tag tag, int rank, std::string text);
  void exchange_messages(bool react);
  int next_rank() const { return (group_.rank() + 1) % group_.size(); }

  MpiGroup group_;
  const Journal& journal_;
  const Seconds timeout_;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::deque<const std::string*> collectives_;
  Clock::time_point collective_since_;
  Waiting host_;
  std::atomic<int> excuses_ = 0;

  // The thread's own.
  std::list<Message> outbox_;
  Clock::time_point next_journal_;
  Clock::time_point excused_at_;
  Clock::time_point excuse_sent_at_;
  std::optional<Clock::time_point> asked_about_;  // the start of the wait under inquiry
  Clock::time_point asked_at_;
  std::map<int, std::string> answers_;
  std::optional<Clock::time_point> questioned_at_;
  int lowest_asker_ = 0;
  bool owes_excuse_ = false;
  std::optional<std::pair<int, Clock::time_point>> farewell_;
  std::thread thread_;
  std::jthread poller_;  // asks the communicator what has finished
};

}  // namespace tandem::detail
