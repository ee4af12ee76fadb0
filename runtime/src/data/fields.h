#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tandem/dataset.h"

namespace tandem::detail {

/// The target of a token that has no loss, as in libtorch.
inline constexpr std::int64_t kIgnoredTarget = -100;

/// A field's first dimension, or 1 for a scalar.
inline std::int64_t full_length(const Field& field) {
  return field.shape.empty() ? 1 : field.shape.front();
}

/// The bytes of one step along a field's first dimension.
std::int64_t item_bytes(const Field& field);

/// Such as "field 'boxes' of shape [8, 4] in Float, padded with 0".
std::string describe(const Field& field);

/// Throws unless the names differ and the shapes are possible.
void check_fields(const std::vector<Field>& fields);

}  // namespace tandem::detail
