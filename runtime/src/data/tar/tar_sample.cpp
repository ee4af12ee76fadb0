#include "tandem/tar_sample.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "data/storage/gzip.h"
#include "data/tar/tar_reader.h"
#include "data/tar/tar_shards.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem {
namespace detail {

TarSample TarShards::parse(const std::string& shard, std::string_view bytes) {
  TarSample sample;
  sample.shard_ = shard;
  const MemoryBlob archive(shard, bytes);
  TarReader reader(archive, false);
  auto room = kLargestSample;
  while (auto member = reader.next()) {
    if (sample.members_.empty()) sample.key_ = member->key;
    if (member->key != sample.key_) throw Error("'", shard, "' has changed since it was indexed");
    auto data = bytes.substr(member->data, member->size);
    if (member->field.ends_with(".gz")) {
      const auto inflated = std::make_shared<std::string>();
      inflate_gzip(MemoryBlob(concat(shard, ": ", member->key, ".", member->field), data), room,
                   [&](std::string_view part) { *inflated += part; });
      room -= std::ssize(*inflated);
      sample.memory_.push_back(inflated);
      member->field.resize(member->field.size() - 3);
      data = *inflated;
    }
    sample.members_.push_back({std::move(member->field), data});
  }
  if (sample.members_.empty()) throw Error("'", shard, "' has changed since it was indexed");
  return sample;
}

}  // namespace detail

std::optional<std::string_view> TarSample::find(std::string_view field) const {
  const auto member = std::ranges::find(members_, field, &Member::field);
  if (member == members_.end()) return std::nullopt;
  return member->bytes;
}

std::string_view TarSample::operator[](std::string_view field) const {
  if (const auto bytes = find(field)) return *bytes;
  throw Error("there is no member '", field, "', only ",
              detail::quoted_list(std::views::transform(members_, &Member::field)),
              "; the members of a sample must be neighbours, as after tar --sort=name");
}

}  // namespace tandem
