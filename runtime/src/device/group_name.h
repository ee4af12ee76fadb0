#pragma once

#include <string>
#include <string_view>

#include "tandem/error.h"
#include "tandem/group.h"

namespace tandem::detail {

/// `operation` for the journal, which then tells ranks that pass different groups.
inline std::string name_with_shape(std::string_view operation, const ProcessGroup& group) {
  return concat(operation, " in groups of ", group.size(), " ranks, ", group.stride(), " apart");
}

}  // namespace tandem::detail
