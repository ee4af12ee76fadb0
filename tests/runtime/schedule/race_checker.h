#pragma once

#include <optional>
#include <string>
#include <vector>

#include "schedule/schedule.h"

namespace tandem::test {

using Operations = std::vector<detail::Operation>;

/// The first fault in one rank's operations, for `units` units and the root: an unordered access,
/// a wait that precedes its record, a unit bound to other weights than its latest, frozen ones too,
/// or a gradient that does not reach its shard exactly once, and then the other groups, before the
/// update. So is a compute shard that is stale or refreshed twice, and a chunk that does not pass
/// through upload, update and download once, before the host goes on. In a group of one rank, so is
/// any transfer or event but those of offloading and of the sum across groups.
///
/// A wait refers to an earlier record, so without a fault one rank's streams form no cycle.
std::optional<std::string> find_fault(const Operations& operations, int units,
                                      const detail::ScheduleOptions& options);

/// Those that involve other ranks. launch_order.h shows that they form no cycle between ranks.
Operations collectives_of(const Operations& operations);

}  // namespace tandem::test
