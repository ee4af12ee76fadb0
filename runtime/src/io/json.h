#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

// Reading JSON that may be damaged or absurd.
namespace tandem::detail {

using Json = nlohmann::json;

/// Refuses duplicate names, deep nesting and more than `most_values` before it builds anything.
Json parse_object(std::string_view text, std::int64_t most_values);

/// A whole number, 0 or more.
std::int64_t count_of(const Json& value);
std::vector<std::int64_t> shape_of(const Json& value);

}  // namespace tandem::detail
