#pragma once

#include <cstdint>
#include <optional>

#include "io/json.h"
#include "tandem/error.h"

// The fields of a JSON object that people write. Errors name the field.
namespace tandem::models {

using detail::dump_json;
using detail::Json;

/// Null if it is absent or null.
inline const Json* find_field(const Json& object, const char* key) {
  const auto entry = object.find(key);
  return entry == object.end() || entry->is_null() ? nullptr : &*entry;
}

inline std::int64_t count_field(const Json& object, const char* key,
                                std::optional<std::int64_t> fallback = {},
                                std::int64_t most = 1 << 24, std::int64_t least = 1) {
  const Json* value = find_field(object, key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) throw Error(key, " is missing");
  if (!value->is_number_integer() || *value < least || *value > most) {
    throw Error(key, " is ", dump_json(*value), "; use a whole number from ", least, " to ", most);
  }
  return *value;
}

inline double positive_field(const Json& object, const char* key,
                             std::optional<double> fallback = {}) {
  const Json* value = find_field(object, key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) throw Error(key, " is missing");
  if (!value->is_number() || *value <= 0)
    throw Error(key, " is ", dump_json(*value), "; use a positive number");
  return *value;
}

/// False if it is absent.
inline bool flag_field(const Json& object, const char* key) {
  const Json* value = find_field(object, key);
  if (value != nullptr && !value->is_boolean())
    throw Error(key, " is ", dump_json(*value), "; use true or false");
  return value != nullptr && value->get<bool>();
}

/// Throws if it is there with another value.
inline void require_field(const Json& object, const char* key, const Json& supported) {
  const Json* value = find_field(object, key);
  if (value != nullptr && *value != supported) {
    throw Error(key, " is ", dump_json(*value), ", but only ", dump_json(supported),
                " is supported");
  }
}

}  // namespace tandem::models
