#pragma once

#include <string>
#include <string_view>

#include "tandem/error.h"
#include "tandem/group.h"
#include "world_state.h"

namespace tandem::detail {

/// Such as "rank 2 has A, but rank 3 has B", for the lowest rank whose `text` is not that of its
/// group's first member; empty if there is none. All ranks call it, and get the same answer. It
/// involves only the hosts.
inline std::string difference_within_groups(const ProcessGroup& group, std::string_view operation,
                                            const std::string& text) {
  const auto texts = group.state()->host().all_gather(operation, text);
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    const int first = rank - (rank / group.stride() % group.size() * group.stride());
    if (texts[rank] != texts[first])
      return concat("rank ", first, " has ", texts[first], ", but rank ", rank, " has ",
                    texts[rank]);
  }
  return {};
}

}  // namespace tandem::detail
