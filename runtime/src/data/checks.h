#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "tandem/error.h"

// Checks of arguments that data sets, the loader and transforms share.
namespace tandem::detail {

/// `what` starts the message, as in "[DataLoader] workers". NaN is outside every range.
template <typename Number = std::int64_t>
void check_range(const std::string& what, std::type_identity_t<Number> value,
                 std::type_identity_t<Number> least, std::type_identity_t<Number> most) {
  if (value >= least && value <= most) return;
  throw Error(what, " is ", value, "; use ", least, " to ", most);
}

inline void check_index(const char* dataset, std::int64_t index, std::int64_t size) {
  if (index < 0 || index >= size)
    throw Error("[", dataset, "] there is no sample ", index, " in ", size);
}

}  // namespace tandem::detail
