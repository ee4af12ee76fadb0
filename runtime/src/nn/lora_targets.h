#pragma once

namespace tandem::detail {

/// The layers that get an adapter unless others are named.
inline constexpr const char* kDefaultLoraTarget = "*_proj";

}  // namespace tandem::detail
