#pragma once

#include <cstdint>

namespace tandem::detail {

/// The tokens whose logits exist at once. Each chunk reads and writes the head's whole gradient, so
/// it must have enough of them for the product to outweigh that.
constexpr std::int64_t chunk_tokens(bool cuda) { return cuda ? 2048 : 256; }

/// The queries that share a mask, where attention's kernel has no window of its own.
constexpr std::int64_t kWindowBlock = 512;

/// The most groups that `_grouped_mm` takes, and the most elements of an operand: it is known to
/// reach outside those that int32 cannot count.
constexpr std::int64_t kMostGroupedMatrices = 1023;
constexpr std::int64_t kMostGroupedElements = (std::int64_t{1} << 31) - 1;

}  // namespace tandem::detail
