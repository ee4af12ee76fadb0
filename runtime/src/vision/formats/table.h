#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "io/text.h"
#include "tandem/error.h"
#include "vision/formats/bytes.h"

namespace tandem::vision::detail {

using Row = std::span<const std::string_view>;

/// Calls `take` with the words of each line that has any. Errors get the line's number.
void for_each_row(std::string_view text, const std::function<void(Row)>& take);

template <typename T>
T parse_number(std::string_view word) {
  const auto value = tandem::detail::to_number<T>(word);
  if (!value) throw Error("it has ", excerpt(word), " where a number belongs");
  return *value;
}

}  // namespace tandem::vision::detail
