#include "train/model_context.h"

#include "io/json.h"

namespace tandem::detail {

std::optional<std::int64_t> context_length(const std::string& config) {
  const auto json = parse_json_or_null(config);
  for (const auto* path : {"/text_config/max_position_embeddings", "/max_position_embeddings"}) {
    const Json::json_pointer place(path);
    if (json.contains(place) && json[place].is_number_integer())
      return json[place].get<std::int64_t>();
  }
  return std::nullopt;
}

}  // namespace tandem::detail
