#include "tandem/world.h"

#include <cstdlib>
#include <exception>
#include <list>
#include <mutex>

#include "deadline.h"
#include "failure.h"
#include "tandem/log.h"
#include "world_state.h"

namespace tandem {
namespace {

// There is no watchdog yet, and the calls that make one would wait for ever.
void wait_for_all(MPI_Comm communicator, detail::Seconds timeout) {
  const auto start = detail::Clock::now();
  if (detail::await_barrier(communicator, [&] { return detail::Clock::now() - start > timeout; }))
    return;
  detail::abort_job(detail::concat("timeout: ", detail::rank_name(communicator), " waited ",
                                   timeout.count(),
                                   " s for the other ranks to construct the World"));
}

// Under a launcher that it does not know, MPI makes each process a job of its own. Those would all
// train on the same data and write to the same folder.
void check_launcher_matches_mpi() {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  // The innermost launcher comes first: mpirun may start one rank in an allocation for many.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE"}) {
    const char* tasks = std::getenv(name);
    if (tasks == nullptr) continue;
    if (ranks > 1 || std::strtol(tasks, nullptr, 10) < 2) return;
    throw Error("[World] ", name, " is ", tasks,
                ", but MPI sees 1 rank, so each process would train alone. Use srun --mpi=pmix, or "
                "the mpirun of the MPI that this program was built with; for a single rank, "
                "mpirun -n 1");
  }
}

std::shared_ptr<detail::WorldState> open_world(MPI_Comm communicator, const WorldOptions& options) {
  if (options.threads < 0) {
    throw Error("[World] threads is ", options.threads,
                "; use 1 or more, or 0 to follow the cores");
  }
  detail::set_job_timeout("World", options.timeout);
  int level = 0;
  MPI_Initialized(&level);
  if (level != 0) MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    throw Error(
        "[World] MPI is not running with MPI_THREAD_MULTIPLE, which the communication thread "
        "needs; start it with MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided)");
  }
  if (communicator == MPI_COMM_NULL) throw Error("[World] the communicator is MPI_COMM_NULL");
  check_launcher_matches_mpi();
  detail::report_uncaught_exceptions();
  wait_for_all(communicator, options.timeout);
  // Longer than the timeout, since the watchdog knows more about the waits that it does cover.
  const detail::Deadline deadline(detail::lenient(2 * options.timeout),
                                  detail::rank_name(communicator),
                                  "the World to start; some rank or its device is frozen");
  return std::make_shared<detail::WorldState>(communicator, options);
}

void keep_forever(std::shared_ptr<detail::WorldState> state) {
  static std::mutex mutex;
  static auto* const abandoned = new std::list<std::shared_ptr<detail::WorldState>>;
  const std::scoped_lock lock(mutex);
  abandoned->push_back(std::move(state));
}

}  // namespace

World::World(int& argc, char**& argv, const WorldOptions& options) {
  detail::set_job_timeout("World", options.timeout);
  ends_mpi_ = detail::start_mpi(argc, argv);
  state_ = open_world(MPI_COMM_WORLD, options);
}

World::World(MPI_Comm communicator, const WorldOptions& options)
    : state_(open_world(communicator, options)) {}

World::~World() {
  try {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended != 0) {
      log::error("[World] MPI_Finalize was called while a World existed; destroy the World first");
      std::_Exit(1);
    }
    if (std::uncaught_exceptions() > exceptions_at_start_ || state_->host().diverged()) {
      const detail::Deadline deadline(detail::lenient(state_->timeout()),
                                      detail::concat("rank ", rank()),
                                      "its communication to stop after an error");
      detail::report_leaving(rank());
      state_->abandon();
      keep_forever(state_);
      return;
    }
    state_->close();
    if (ends_mpi_) detail::end_mpi();
  } catch (const std::exception& error) {
    detail::abort_job(error.what());
  }
}

int World::rank() const { return state_->rank(); }
int World::size() const { return state_->size(); }
int World::local_rank() const { return state_->placement().local_rank; }
int World::local_size() const { return state_->placement().local_size; }
DeviceKind World::device_kind() const { return state_->device_kind(); }
int World::device_index() const { return state_->backend().device_index(); }
std::string World::device_name() const { return state_->backend().device_name(); }
bool World::has_fast_bf16() const { return state_->has_fast_bf16(); }
int World::threads() const { return state_->threads(); }
void World::barrier() { state_->host().agree("World::barrier"); }

}  // namespace tandem
