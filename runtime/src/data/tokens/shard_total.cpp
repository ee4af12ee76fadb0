#include "data/tokens/shard_total.h"

#include "data/storage/series.h"
#include "io/json.h"
#include "tandem/error.h"

namespace tandem::detail {

void check_shard_total(Storage& storage, const std::string& description, std::int64_t tokens) {
  constexpr std::int64_t kLargest = 1 << 20;
  if (storage.options().allow_missing_shards) return;
  const auto file = storage.open_if_there(description);
  if (!file) return;
  // Other tools write files of that name too.
  const auto json = parse_json_or_null(file->some(0, kLargest));
  if (!json.contains("tokenizer") || !json.contains("chat") || !json.contains("tokens")) return;
  const auto& written = json.at("tokens");
  if (!written.is_number_integer() || written.get<std::int64_t>() <= tokens) return;
  throw Error("'", file->name(), "' counts ", written.get<std::int64_t>(),
              " tokens, but the shards beside it hold ", tokens, ", so one is missing",
              kMissingShardRemedy);
}

}  // namespace tandem::detail
