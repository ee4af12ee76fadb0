#pragma once

#include <vector>

#include "cost/cluster.h"
#include "cost/workload.h"
#include "schedule/matrix_owners.h"

// What the updater and the optimizers cost. `elements` are those of a rank's shards.
namespace tandem::detail::cost {

/// The gradients' norm, over so many units.
Work norm_work(double elements, int units, const Job& job, const Cluster& cluster);
Work adamw_work(double elements, const Job& job, const Cluster& cluster);

/// Muon's passes over its matrices, before and after they are orthogonalised.
Work momentum_work(double elements, const Job& job);
Work apply_work(double elements, const Job& job);
/// The rounds in between, by the optimizer's own choice of owners.
std::vector<RoundLoad> muon_rounds(const Workload& workload, const Job& job);
/// Of one round, without its all-to-alls.
Work round_work(const RoundLoad& round, const Job& job, const Cluster& cluster);

}  // namespace tandem::detail::cost
