#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

// The part of the race checker that looks at several ranks.
namespace tandem::test {

/// A collective that a rank's host launches, or an exchange between the hosts.
struct Launch {
  static constexpr int kHost = -1;

  std::string call;
  /// The unit that it serves, or -1.
  int unit = -1;
  /// Their ranks in the world, in ascending order. They tell communicators apart.
  std::vector<int> members;
  int stream = kHost;

  bool operator==(const Launch&) const = default;
};
using Launches = std::vector<Launch>;

std::ostream& operator<<(std::ostream& out, const Launch& launch);

/// The first fault in the launches of each rank: collectives on two streams of a rank, members that
/// meet in different collectives, a deadlock, or groups that do not keep to one order.
///
/// It plays the hosts under the strictest rule, which holds while NCCL connects: a launch returns
/// only once all members have come to it. If all get through, the order in which they did is one
/// for the whole world. Each stream follows it, and `find_fault` shows that a stream waits only for
/// what was queued earlier. So no timing can form a cycle.
std::optional<std::string> find_order_fault(const std::vector<Launches>& ranks);

}  // namespace tandem::test
