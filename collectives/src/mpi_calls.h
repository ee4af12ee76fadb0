#pragma once

#include <mpi.h>

#include <chrono>
#include <functional>
#include <span>
#include <string>

namespace tandem::detail {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Throws unless `status` is MPI_SUCCESS.
void check_mpi(int status, const char* call);

/// Starts MPI if it is not running, and says whether it did. Both wait for the other ranks, and end
/// the job if that outlasts its timeout.
bool start_mpi(int& argc, char**& argv);
void end_mpi();

/// Such as "rank 3", by its number in `communicator`.
std::string rank_name(MPI_Comm communicator = MPI_COMM_WORLD);

/// Runs `work`, which may block for ever, on a thread of its own, and waits for at most `limit`.
void run_with_timeout(Seconds limit, const std::function<void()>& work) noexcept;

/// Prints `cause` and ends every rank of the job with status 1, even if other threads are stuck.
[[noreturn]] void abort_job(const std::string& cause) noexcept;

/// Calls `done`, which makes MPI progress, until it says yes, and sleeps in between, where MPI's
/// own waits would spin. Returns false once `give_up` says so.
bool poll_until(const std::function<bool()>& done, const std::function<bool()>& give_up = {});

/// Polls until `requests` are complete.
bool await(std::span<MPI_Request> requests, const std::function<bool()>& give_up = {});

/// A barrier that sleeps while it waits. Returns false once `give_up` says so.
bool await_barrier(MPI_Comm communicator, const std::function<bool()>& give_up = {});

/// A private duplicate of a communicator, whose calls return their errors.
class MpiComm {
 public:
  explicit MpiComm(MPI_Comm parent);
  MpiComm(const MpiComm&) = delete;
  MpiComm& operator=(const MpiComm&) = delete;

  MPI_Comm comm() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Frees the communicator. That is collective, so no destructor may do it.
  void close();

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace tandem::detail
