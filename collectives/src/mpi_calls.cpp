#include "mpi_calls.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

#include "deadline.h"
#include "host_name.h"
#include "tandem/error.h"
#include "tandem/log.h"

// Open MPI's switch for its notices, up to version 4. Weak, since no other MPI has it.
extern "C" [[gnu::weak]] bool orte_execute_quiet;

namespace tandem::detail {
namespace {

using namespace std::chrono_literals;

// While MPI starts and once it ends, MPI_Abort is not allowed.
std::atomic<bool> may_abort = true;

}  // namespace

void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, text, &length);
  throw Error("[MPI] ", call, " failed: ", text);
}

bool start_mpi(int& argc, char**& argv) {
  int flag = 0;
  MPI_Finalized(&flag);
  if (flag != 0) {
    throw Error(
        "[World] MPI has ended and cannot start again; for several worlds in turn, "
        "put them inside tandem::run");
  }
  MPI_Initialized(&flag);
  if (flag != 0) return false;
  // Without mpirun, Open MPI would fork a daemon that needs ssh.
  setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
  may_abort = false;
  const Deadline deadline(lenient(job_timeout()), "a rank on " + host_name(),
                          "MPI to start; some rank is frozen, has not started or is cut off");
  check_mpi(MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &flag), "MPI_Init_thread");
  may_abort = true;
  return true;
}

void end_mpi() {
  const Deadline deadline(lenient(job_timeout()), rank_name(), "MPI to end; some rank is frozen");
  may_abort = false;
  MPI_Finalize();
}

std::string rank_name(MPI_Comm communicator) {
  int rank = 0;
  MPI_Comm_rank(communicator, &rank);
  return concat("rank ", rank);
}

void run_with_timeout(Seconds limit, const std::function<void()>& work) noexcept try {
  std::packaged_task<void()> task(work);
  const auto done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(limit);
} catch (const std::exception&) {
  work();  // no thread can be started, and blocking is better than saying nothing
}

void abort_job(const std::string& cause) noexcept {
  // A pipe may be full, or another thread may be stuck with the lock of a stream or of MPI.
  run_with_timeout(3s, [&] { log::error(cause); });
  run_with_timeout(2s, [] { std::fflush(nullptr); });
  // MPI_Abort would send mpirun a notice. With PMIx 4, one thread of mpirun may free that before
  // another has read it, which then prints ORTE_ERROR_LOG. Setting this any earlier, or through
  // the environment, would also hide the notices that explain why MPI cannot start.
  if (&orte_execute_quiet != nullptr) orte_execute_quiet = true;
  if (may_abort) run_with_timeout(5s, [] { MPI_Abort(MPI_COMM_WORLD, 1); });
  std::_Exit(1);  // which makes the launcher end the other ranks
}

bool poll_until(const std::function<bool()>& done, const std::function<bool()>& give_up) {
  // MPI moves data inside the test. A test that took this long did so, and more may be ready.
  constexpr auto kBusy = 15us;
  auto idle_since = Clock::now();
  while (true) {
    const auto before = Clock::now();
    // Open MPI's tests look first and progress afterwards, so only a second one sees the result.
    for (int look = 0; look < 2; ++look) {
      if (done()) return true;
    }
    if (give_up && give_up()) return false;
    const auto after = Clock::now();
    if (after - before > kBusy) {
      idle_since += (after - idle_since) / 2;
      continue;
    }
    // Sleeping for a fraction of the wait so far bounds both the delay and the wake-ups.
    std::this_thread::sleep_for(std::clamp<Clock::duration>((after - idle_since) / 4, 10us, 2ms));
  }
}

bool await(std::span<MPI_Request> requests, const std::function<bool()>& give_up) {
  const auto all_done = [&] {
    int done = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
    return done != 0;
  };
  return poll_until(all_done, give_up);
}

bool await_barrier(MPI_Comm communicator, const std::function<bool()>& give_up) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(communicator, &request), "MPI_Ibarrier");
  return await({&request, 1}, give_up);
}

MpiComm::MpiComm(MPI_Comm parent) {
  check_mpi(MPI_Comm_dup(parent, &comm_), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
}

void MpiComm::close() {
  if (comm_ != MPI_COMM_NULL) check_mpi(MPI_Comm_free(&comm_), "MPI_Comm_free");
}

}  // namespace tandem::detail
