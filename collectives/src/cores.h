#pragma once

#include <mpi.h>

#include <filesystem>
#include <optional>
#include <vector>

namespace tandem::detail {

/// Where a rank sits on its host.
struct Placement {
  int local_rank = 0;
  int local_size = 1;
  /// For each rank, the lowest rank on its host.
  std::vector<int> hosts;
  /// The cores that are this rank's to use, at least 1.
  int cores = 1;
};

/// Those that this process may run on, as the system numbers them, which is by hardware thread.
std::vector<int> allowed_cores();

/// All ranks of `communicator` call it.
Placement find_placement(MPI_Comm communicator);

/// A rank's cores, given for each core that it may run on how many ranks may do so, and the
/// container's limit for all `local_size` ranks together.
int share_of_cores(const std::vector<int>& ranks_per_core, std::optional<double> quota,
                   int local_size);

/// The limit, in cores, that the control group mounted at `root` sets (version 1 or 2).
std::optional<double> cpu_quota(const std::filesystem::path& root);

}  // namespace tandem::detail
