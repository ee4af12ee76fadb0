#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>

#include "tandem/error.h"
#include "tandem/group.h"

namespace tandem {

/// Rows whose positions are shared out among a group, in order and in parts of one length. What
/// lies past the end of the rows is padding. All calls are local.
struct SequenceSplit {
  ProcessGroup group;
  /// Of a whole row.
  std::int64_t length = 0;

  /// The positions that each member holds, with padding.
  std::int64_t part_length() const { return (length + group.size() - 1) / group.size(); }
  /// The first position of this rank's part. It may lie past the end of a short row.
  std::int64_t offset() const { return group.rank() * part_length(); }
  /// How many of this rank's positions lie within the row; they come first.
  std::int64_t unpadded_length() const {
    return std::clamp<std::int64_t>(length - offset(), 0, part_length());
  }

  /// A copy of this rank's part of `rows`, which are [batch, length, ...].
  at::Tensor part_of(const at::Tensor& rows, const at::Scalar& padding = 0) const {
    if (rows.dim() < 2 || rows.size(1) != length) {
      throw Error("[SequenceSplit] the rows are ", rows.sizes(), "; they must be [batch, ", length,
                  ", ...]");
    }
    auto shape = rows.sizes().vec();
    shape[1] = part_length();
    auto part = rows.new_full(shape, padding);
    part.narrow(1, 0, unpadded_length()).copy_(rows.slice(1, offset(), offset() + part_length()));
    return part;
  }

  bool operator==(const SequenceSplit&) const = default;
};

}  // namespace tandem
