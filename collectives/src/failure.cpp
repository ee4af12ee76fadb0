#include "failure.h"

#include <array>
#include <atomic>

#include "deadline.h"
#include "hash.h"
#include "mpi_calls.h"
#include "tandem/log.h"
#include "tandem/world.h"

namespace tandem {
namespace detail {
namespace {

std::atomic<bool> inside_run = false;

std::string with_rank(const std::string& cause) { return concat(rank_name(), ": ", cause); }

// Whether every rank fails with this cause at about this time.
bool shared_by_all(const MpiComm& everyone, const std::string& cause) {
  static std::array<std::uint64_t, 2> bits;  // MPI may write here after we have given up
  bits = {hash_bytes(cause), ~hash_bytes(cause)};
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, bits.data(), 2, MPI_UINT64_T, MPI_BOR, everyone.comm(),
                           &request),
            "MPI_Iallreduce");
  const auto deadline = Clock::now() + std::chrono::seconds(2);
  return await({&request, 1}, [&] { return Clock::now() > deadline; }) && (bits[0] & bits[1]) == 0;
}

}  // namespace

std::string cause_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return message.substr(0, message.find("\nException raised from "));
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

void report_uncaught_exceptions() {
  static const std::terminate_handler previous = std::set_terminate([] {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended == 0 && std::current_exception()) {
      const auto cause = with_rank(cause_of(std::current_exception()));
      run_with_timeout(Seconds(3), [cause] { log::error(cause); });
    }
    previous();
  });
}

void report_leaving(int rank) {
  if (!inside_run) log::error(concat("rank ", rank, " is leaving the job after an error"));
}

}  // namespace detail

int run(int& argc, char**& argv, const std::function<int()>& body) {
  return run(argc, argv, WorldOptions().timeout, body);
}

int run(int& argc, char**& argv, std::chrono::duration<double> timeout,
        const std::function<int()>& body) {
  detail::set_job_timeout("run", timeout);
  const bool ends_mpi = detail::start_mpi(argc, argv);
  const auto deadline_for = [](const char* awaited) {
    return detail::Deadline(detail::lenient(detail::job_timeout()), detail::rank_name(), awaited);
  };
  const auto duplicate = [&] {
    const auto deadline = deadline_for("the other ranks to call tandem::run");
    return detail::MpiComm(MPI_COMM_WORLD);
  };
  auto everyone = duplicate();
  auto finished = duplicate();
  detail::inside_run = true;
  std::string cause;
  try {
    const int status = body();
    // Ending MPI waits for all ranks, and those may be waiting for this one elsewhere.
    if (status != 0) return status;
    // Without a limit: a rank may work alone after its World, or in one that this rank is not in.
    if (ends_mpi) detail::await_barrier(finished.comm());
    finished.close();
    everyone.close();
    if (ends_mpi) detail::end_mpi();
    return 0;
  } catch (...) {
    cause = detail::cause_of(std::current_exception());
  }
  const auto deadline = deadline_for("the other ranks to leave after an error");
  if (!detail::shared_by_all(everyone, cause)) detail::abort_job(detail::with_rank(cause));
  if (everyone.rank() == 0) log::error(cause);
  // The first rank to exit has the others killed, so none may exit before the cause is printed.
  MPI_Barrier(everyone.comm());
  return 1;
}

}  // namespace tandem
