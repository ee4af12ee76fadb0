#include "runtime/schedule/launch_order.h"

#include <algorithm>
#include <set>

#include "io/text.h"

namespace tandem::test {
namespace {

using detail::concat;

bool does_the_same(const Launch& a, const Launch& b) {
  return a.call == b.call && a.unit == b.unit && a.members.size() == b.members.size();
}

class Hosts {
 public:
  explicit Hosts(const std::vector<Launches>& ranks) : ranks_(ranks), done_(ranks.size()) {}

  std::optional<std::string> play() {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        const auto* launch = next(rank);
        if (launch == nullptr || !have_all_come_to(*launch)) continue;
        for (const int member : launch->members) {
          if (!does_the_same(*next(member), *launch))
            return concat("rank ", rank, " in ", *launch, " meets rank ", member, " in ",
                          *next(member));
          ++done_[member];
        }
        has_moved = true;
      }
    }
    std::string waits;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (const auto* launch = next(rank)) waits += concat("; rank ", rank, " waits in ", *launch);
    }
    return waits.empty() ? std::nullopt : std::optional("deadlock" + waits);
  }

 private:
  const Launch* next(int rank) const {
    return done_[rank] < ranks_[rank].size() ? &ranks_[rank][done_[rank]] : nullptr;
  }

  // The hosts' own channel is another communicator than the devices' of the same ranks.
  bool have_all_come_to(const Launch& launch) const {
    return std::ranges::all_of(launch.members, [&](int member) {
      const auto* theirs = next(member);
      return theirs != nullptr && theirs->members == launch.members &&
             (theirs->stream == Launch::kHost) == (launch.stream == Launch::kHost);
    });
  }

  const std::vector<Launches>& ranks_;
  std::vector<std::size_t> done_;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Launch& launch) {
  return out << launch.call << " of unit " << launch.unit << " among {"
             << detail::join(launch.members, ", ") << "}";
}

std::optional<std::string> find_order_fault(const std::vector<Launches>& ranks) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    std::set<int> streams = {Launch::kHost};
    for (const auto& launch : ranks[rank]) {
      if (!std::ranges::binary_search(launch.members, rank))
        return concat("rank ", rank, " is no member of ", launch);
      streams.insert(launch.stream);
      if (streams.size() > 2) return concat("rank ", rank, " has ", launch, " on a second stream");
    }
  }
  if (auto fault = Hosts(ranks).play()) return fault;
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    if (!std::ranges::equal(ranks[rank], ranks[0], does_the_same))
      return concat("rank ", rank, " keeps to another order than rank 0");
  }
  return std::nullopt;
}

}  // namespace tandem::test
