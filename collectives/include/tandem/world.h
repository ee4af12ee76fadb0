#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "tandem/error.h"

namespace tandem {
namespace detail {
class WorldState;
}

enum class DeviceKind : std::uint8_t { kAuto, kCpu, kCuda };

struct WorldOptions {
  /// kAuto takes a GPU if the host has one. A GPU that is present but unusable is an error.
  DeviceKind device = DeviceKind::kAuto;
  /// Compute threads of this rank. 0 takes OMP_NUM_THREADS, or else its share of the host's cores.
  int threads = 0;
  /// The job ends when a rank has waited this long for the others, or for its disk.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// On the CPU, tells malloc to keep freed memory, so that activations cause no page faults.
  /// This affects the whole process.
  bool keep_freed_memory = true;
};

/// The ranks of a job, this rank's device, and the one communication stream.
///
/// All ranks construct and destroy it together. A world that is destroyed by an exception does not
/// wait for the others; it makes them stop.
class World {
 public:
  /// Spans MPI_COMM_WORLD. If MPI is not running yet, starts it, and ends it on destruction.
  World(int& argc, char**& argv, const WorldOptions& options = {});
  /// Spans `communicator`, in a program that started MPI with MPI_THREAD_MULTIPLE.
  explicit World(MPI_Comm communicator, const WorldOptions& options = {});
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // These are local.
  int rank() const;
  int size() const;
  /// This rank's number among the ranks on its host.
  int local_rank() const;
  int local_size() const;
  /// kCpu or kCuda, the same on all ranks.
  DeviceKind device_kind() const;
  /// The CUDA device of this rank; 0 on the CPU.
  int device_index() const;
  std::string device_name() const;
  /// Whether every rank has a GPU that computes in bf16.
  bool has_fast_bf16() const;
  int threads() const;

  /// Returns when all ranks have called it.
  void barrier();

  /// For Tandem's own use.
  const std::shared_ptr<detail::WorldState>& state() const { return state_; }

 private:
  std::shared_ptr<detail::WorldState> state_;
  bool ends_mpi_ = false;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Runs `body` between the start and the end of MPI and returns its status, for `main` to return.
/// An exception ends the whole job with status 1; a cause that all ranks share is printed once.
/// All ranks call it.
int run(int& argc, char**& argv, const std::function<int()>& body);
/// The same, with another limit than the default timeout on the wait for MPI to start.
int run(int& argc, char**& argv, std::chrono::duration<double> timeout,
        const std::function<int()>& body);

}  // namespace tandem
