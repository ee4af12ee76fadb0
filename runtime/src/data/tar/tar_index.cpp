#include "data/tar/tar_index.h"

#include <algorithm>
#include <set>

#include "data/storage/gzip.h"
#include "data/tar/tar_reader.h"
#include "io/bytes.h"
#include "io/checksum.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// An index file is this, the stamp, the digest, 16 bytes for each sample, and a hash of all that;
// little-endian.
constexpr std::string_view kIndexMagic = "TANDEMX1";
constexpr std::int64_t kLongestLabel = 64;

// A damaged label is reported when its sample is read, where it may be skipped.
std::int32_t gzipped_label(const Blob& archive, const TarMember& member) {
  const auto bytes = archive.some(member.data, member.size);
  std::string text;
  try {
    inflate_gzip(MemoryBlob({}, bytes), kLongestLabel,
                 [&](std::string_view part) { text += part; });
  } catch (const Error&) {
    return TarIndex::kNoLabel;
  }
  return parse_label(text);
}

}  // namespace

std::int32_t parse_label(std::string_view text) {
  return to_number<std::int32_t>(trimmed(text)).value_or(TarIndex::kNoLabel);
}

TarIndex TarIndex::scan(const Blob& archive, const std::function<void(const Entry&)>& found) {
  TarIndex index;
  std::string key;
  std::set<std::string> fields;
  const auto finish_sample = [&] {
    if (!index.entries.empty() && found) found(index.entries.back());
  };
  TarReader reader(archive, true);
  while (const auto member = reader.next()) {
    if (index.entries.empty() || member->key != key) {
      finish_sample();
      index.entries.push_back({.begin = member->begin});
      key = member->key;
      fields.clear();
    }
    auto& entry = index.entries.back();
    if (!fields.insert(member->field).second)
      throw Error("'", archive.name(), "' has '", key, ".", member->field, "' twice");
    if (member->end - entry.begin > kLargestSample) {
      throw Error("'", archive.name(), "' has a sample '", key, "' of ", member->end - entry.begin,
                  " bytes; the limit is ", kLargestSample);
    }
    entry.bytes = static_cast<std::int32_t>(member->end - entry.begin);
    if (member->field == "cls" && member->size <= kLongestLabel)
      entry.label = parse_label(archive.some(member->data, member->size));
    if (member->field == "cls.gz" && member->size <= 512)
      entry.label = gzipped_label(archive, *member);
    for (const std::uint64_t part :
         {hash_bytes(key), hash_bytes(member->field), static_cast<std::uint64_t>(member->size),
          static_cast<std::uint64_t>(entry.label)}) {
      index.digest = combine(index.digest, part);
    }
    if (index.entries.size() == 1) {
      const auto start = archive.some(member->data, std::min<std::int64_t>(member->size, 1024));
      index.digest = combine(index.digest, hash_bytes(start));
    }
  }
  finish_sample();
  return index;
}

std::string TarIndex::serialize() const {
  std::string bytes(kIndexMagic);
  append_little_endian(bytes, stamp, 8);
  append_little_endian(bytes, digest, 8);
  for (const auto& entry : entries) {
    append_little_endian(bytes, entry.begin, 8);
    append_little_endian(bytes, entry.bytes, 4);
    append_little_endian(bytes, entry.label, 4);
  }
  append_little_endian(bytes, hash_bytes(bytes), 8);
  return bytes;
}

std::optional<TarIndex> TarIndex::parse(std::string_view bytes) {
  if (!bytes.starts_with(kIndexMagic) || bytes.size() < 32 || bytes.size() % 16 != 0) return {};
  const auto body = bytes.substr(0, bytes.size() - 8);
  if (little_endian(bytes.substr(body.size())) != hash_bytes(body)) return {};
  TarIndex index = {.stamp = little_endian(body.substr(8, 8)),
                    .digest = little_endian(body.substr(16, 8))};
  std::int64_t end = 0;
  for (std::size_t at = 24; at < body.size(); at += 16) {
    const Entry entry = {static_cast<std::int64_t>(little_endian(body.substr(at, 8))),
                         static_cast<std::int32_t>(little_endian(body.substr(at + 8, 4))),
                         static_cast<std::int32_t>(little_endian(body.substr(at + 12, 4)))};
    if (entry.begin < end || entry.begin > std::int64_t{1} << 44 || entry.bytes < 512 ||
        entry.bytes > kLargestSample) {
      return {};
    }
    end = index.entries.emplace_back(entry).end();
  }
  return index;
}

}  // namespace tandem::detail
