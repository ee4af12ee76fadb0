#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tandem::detail {

/// The `max_position_embeddings` of a config.json, or of the text model in it.
std::optional<std::int64_t> context_length(const std::string& config);

}  // namespace tandem::detail
