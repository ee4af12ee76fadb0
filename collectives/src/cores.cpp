#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "mpi_calls.h"

namespace tandem::detail {

int share_of_cores(const std::vector<int>& ranks_per_core, std::optional<double> quota,
                   int local_size) {
  double share = 0;
  for (const int ranks : ranks_per_core) share += 1.0 / ranks;
  if (quota) share = std::min(share, *quota / local_size);
  return std::max(1, static_cast<int>(share + 1e-6));
}

std::optional<double> cpu_quota(const std::filesystem::path& root) {
  double quota = 0;
  double period = 0;
  if (std::ifstream unified(root / "cpu.max"); unified) {
    unified >> quota >> period;
  } else {
    std::ifstream(root / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(root / "cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

std::vector<int> allowed_cores() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  sched_getaffinity(0, sizeof(mask), &mask);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

Placement find_placement(MPI_Comm communicator) {
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");
  Placement placement;
  MPI_Comm_rank(host, &placement.local_rank);
  MPI_Comm_size(host, &placement.local_size);

  const auto allowed = allowed_cores();
  std::vector<int> ranks(CPU_SETSIZE);
  for (const int core : allowed) ranks[core] = 1;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, ranks.data(), CPU_SETSIZE, MPI_INT, MPI_SUM, host),
            "MPI_Allreduce");
  int first = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &first);
  MPI_Comm_size(communicator, &size);
  check_mpi(MPI_Bcast(&first, 1, MPI_INT, 0, host), "MPI_Bcast");
  MPI_Comm_free(&host);
  placement.hosts.resize(size);
  check_mpi(MPI_Allgather(&first, 1, MPI_INT, placement.hosts.data(), 1, MPI_INT, communicator),
            "MPI_Allgather");

  std::vector<int> ranks_per_core(allowed.size());
  std::ranges::transform(allowed, ranks_per_core.begin(), [&](int core) { return ranks[core]; });
  placement.cores =
      share_of_cores(ranks_per_core, cpu_quota("/sys/fs/cgroup"), placement.local_size);
  return placement;
}

}  // namespace tandem::detail
