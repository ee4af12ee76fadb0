#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tandem/error.h"

namespace tandem::detail {

/// From 1 up.
inline std::vector<int> divisors_of(std::int64_t number) {
  std::vector<int> divisors;
  for (int each = 1; each <= number; ++each) {
    if (number % each == 0) divisors.push_back(each);
  }
  return divisors;
}

/// Such as "1, 2 or 4": the sizes that would divide `number`, for an error.
inline std::string divisors_text(std::int64_t number) {
  std::string text = "1";
  for (const int each : divisors_of(number)) {
    if (each > 1) text += concat(each < number ? ", " : " or ", each);
  }
  return text;
}

}  // namespace tandem::detail
