#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

// JSON that may be damaged or absurd. Errors leave naming the file to the caller.
namespace tandem::detail {

using Json = nlohmann::json;
/// Keeps names in the order in which they came, for files that people read.
using OrderedJson = nlohmann::ordered_json;

/// Any value. Throws Error if it is broken, or nested so deeply that copying or printing it could
/// overflow the stack.
Json parse_json(std::string_view text);
OrderedJson parse_ordered_json(std::string_view text);
/// Null where `parse_json` would throw.
Json parse_json_or_null(std::string_view text);

/// Stricter, for formats whose shape is known: refuses duplicate names, more than eight levels and
/// more than `most_values` before it builds anything.
Json parse_object(std::string_view text, std::int64_t most_values);

/// On one line, or with `indent` spaces a level. Bytes that are not UTF-8, as in some file names,
/// become U+FFFD.
std::string dump_json(const Json& value, int indent = -1);
std::string dump_json(const OrderedJson& value, int indent = -1);

/// A whole number, 0 or more.
std::int64_t count_of(const Json& value);
std::vector<std::int64_t> shape_of(const Json& value);

}  // namespace tandem::detail
