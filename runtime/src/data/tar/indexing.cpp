#include "data/tar/indexing.h"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "data/source_error.h"
#include "data/storage/address.h"
#include "data/storage/gzip.h"
#include "data/storage/local.h"
#include "data/storage/parallel.h"
#include "data/storage/role.h"
#include "data/storage/selection.h"
#include "data/storage/series.h"
#include "data/window_order.h"
#include "io/checksum.h"
#include "io/output_file.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kLargestIndex = 1 << 30;
// A local shard below this is scanned faster than anyone would notice.
constexpr std::int64_t kWorthCaching = 1 << 25;

// Serves a scan's small reads from larger ones. While samples are large it skips their data, and
// fetches a tenth of the shard at most; once they prove small, it reads straight through.
class ScanBuffer final : public Blob {
 public:
  /// With `keeps`, it reads everything and holds it until `release`.
  ScanBuffer(const Blob& source, bool keeps)
      : Blob(source.name(), source.size()), source_(source), keeps_(keeps) {}

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    const auto held = start_ + std::ssize(buffer_);
    if (offset < start_ || offset + bytes > held) {
      const auto stride = source_.is_remote() && (keeps_ || is_dense_) ? kLongRead : kShortRead;
      const bool goes_on = offset >= start_ && (keeps_ || offset <= held);
      if (!keeps_ || !goes_on) {
        buffer_.erase(0, goes_on ? offset - start_ : buffer_.size());
        start_ = offset;
      }
      const auto from = start_ + std::ssize(buffer_);
      buffer_ += source_.some(from, std::max(offset + bytes - from, stride));
    }
    MemoryBlob(std::string(), buffer_).read(offset - start_, to, bytes);
  }

  void note(const TarIndex::Entry& sample) {
    ++samples_;
    is_dense_ = samples_ >= 8 && sample.end() / samples_ < 6 * kShortRead;
  }
  /// Hands `sink` a range that has been read past.
  void release(std::int64_t begin, std::int64_t end, const Sink& sink) {
    if (begin < start_ || end > start_ + std::ssize(buffer_)) return;
    sink(std::string_view(buffer_).substr(begin - start_, end - begin));
    if (end - start_ < std::ssize(buffer_) / 2) return;
    buffer_.erase(0, end - start_);
    start_ = end;
  }

 private:
  // What lies between two images, if each has a label and Python's tarfile wrote them.
  static constexpr std::int64_t kShortRead = 4096;
  static constexpr std::int64_t kLongRead = 1 << 21;

  const Blob& source_;
  bool keeps_;
  bool is_dense_ = false;
  std::int64_t samples_ = 0;
  mutable std::string buffer_;
  mutable std::int64_t start_ = 0;
};

std::int64_t stored_bytes(const std::vector<TarShard>& shards) {
  std::int64_t total = 0;
  for (const auto& shard : shards) total += shard.blob->size();
  return total;
}

std::vector<Found> find_shards(Storage& storage, const std::string& pattern) {
  std::vector<Found> shards;
  std::vector<Found> others;
  for (auto& found : storage.find(pattern)) {
    const std::string_view name = found.name;
    const bool is_other =
        found.in_folder ? !is_tar(name) : found.by_wildcard && name.ends_with(".index");
    (is_other ? others : shards).push_back(std::move(found));
  }
  check_none_unfinished(storage, shards, others, kTarSuffixes);
  if (shards.empty()) throw Error("'", without_secrets(pattern), "' has no tar files");
  return shards;
}

std::vector<Found> choose_shards(Storage& storage, const std::string& pattern, HeldOut held_out) {
  const auto found = find_shards(storage, pattern);
  check_series(storage, found);
  std::vector<Role> roles;
  roles.reserve(found.size());
  for (const auto& file : found) {
    const bool is_listed = !file.in_folder && !file.by_wildcard && held_out != HeldOut::kPrefer;
    roles.push_back(is_listed ? Role::kUnnamed : role_in(file.name));
  }
  const auto [taken, validation] = select_files(found, roles, held_out, pattern, "TarDataset");
  if (!validation.empty()) {
    log::info(concat("[TarDataset] leaving out ", validation.size(),
                     " validation file(s), such as '",
                     without_secrets(found[validation.front()].address), "'"));
  }
  std::vector<Found> chosen;
  chosen.reserve(taken.size());
  for (const auto i : taken) chosen.push_back(found[i]);
  return chosen;
}

std::vector<TarShard> open_shards(Storage& storage, const std::vector<Found>& found) {
  std::vector<TarShard> shards(found.size());
  in_parallel(shards.size(), storage.options().connections, [&](std::size_t i) {
    shards[i].address = found[i].address;
    shards[i].blob = storage.open(shards[i].address);
    shards[i].gzipped = is_gzip(shards[i].blob->some(0, 3));
  });
  return shards;
}

// The size and the first header, which has a name and a time.
std::uint64_t stamp_of(const TarShard& shard) {
  return combine(shard.blob->size(), hash_bytes(shard.blob->some(0, 1024)));
}

std::optional<TarIndex> load_index(const std::shared_ptr<const Blob>& file, const TarShard& shard) {
  if (!file || file->size() > kLargestIndex) return {};
  auto index = TarIndex::parse(file->some(0, file->size()));
  if (!index || index->stamp != stamp_of(shard)) return {};
  if (!shard.gzipped && !index->entries.empty() && index->entries.back().end() > shard.blob->size())
    return {};
  return index;
}

// If all shards fit into the cache, a scan leaves their pieces there for the first epoch.
TarIndex scan_shard(Storage& storage, const TarShard& shard, std::int64_t piece, bool all_fit) {
  const auto source = shard.is_one_piece() ? storage.cache().open(shard.whole()) : shard.blob;
  const bool keeps = all_fit && source->is_remote();
  ScanBuffer archive(*source, keeps);
  Extent open_piece = {shard.blob};
  const auto keep = [&] {
    archive.release(open_piece.begin, open_piece.end,
                    [&](std::string_view bytes) { storage.cache().keep(open_piece, bytes); });
    open_piece.end = 0;
  };
  auto index = TarIndex::scan(archive, [&](const TarIndex::Entry& sample) {
    archive.note(sample);
    if (!keeps) return;
    if (open_piece.end == 0) open_piece.begin = sample.begin;
    open_piece.end = sample.end();
    if (open_piece.end - open_piece.begin >= piece) keep();
  });
  if (open_piece.end > 0) keep();
  index.stamp = stamp_of(shard);
  return index;
}

// A shard of one piece is wholly in the cache while it is scanned, and may inflate severalfold.
std::size_t scans_at_once(const Storage& storage, const std::vector<TarShard>& shards) {
  std::int64_t count = 4 * storage.options().connections;
  for (const auto& shard : shards) {
    if (!shard.blob->is_remote()) count = std::min<std::int64_t>(count, 8);
    if (shard.is_one_piece())
      count = std::min(count, storage.options().cache_bytes / 16 / (shard.blob->size() + 1));
  }
  return std::max<std::int64_t>(count, 1);
}

}  // namespace

std::int64_t piece_bytes(const std::vector<TarShard>& shards) {
  return piece_bytes(stored_bytes(shards));
}

std::vector<TarShard> index_shards(Storage& storage, const std::string& pattern, HeldOut held_out) {
  auto shards = open_shards(storage, choose_shards(storage, pattern, held_out));
  const auto piece = piece_bytes(shards);
  const bool all_fit = Cache::capacity_for(stored_bytes(shards)) <= storage.options().cache_bytes;
  std::once_flag announced;
  const auto fetch_or_scan = [&](const TarShard& shard) {
    const bool has_query = shard.blob->is_remote() && shard.address.find('?') != std::string::npos;
    const auto beside = has_query ? nullptr : storage.open_if_there(shard.address + ".index");
    if (auto index = load_index(beside, shard)) return std::move(*index);
    if (beside)
      log::warning(
          concat("[TarDataset] '", beside->name(), "' does not fit its shard; scanning that"));
    if (shard.blob->is_remote()) {
      std::call_once(announced, [&] {
        log::info(concat("[TarDataset] scanning '", without_secrets(pattern), "' once for this ",
                         "host; indexes from TarDataset::write_indexes would save that"));
      });
    }
    return scan_shard(storage, shard, piece, all_fit);
  };

  in_parallel(shards.size(), scans_at_once(storage, shards), [&](std::size_t i) {
    auto& shard = shards[i];
    const bool needs_cache = shard.blob->is_remote() || shard.gzipped;
    std::filesystem::path kept;
    Descriptor held;
    try {
      if (needs_cache || shard.blob->size() >= kWorthCaching) {
        held = storage.cache().lock(storage.cache().index_path(*shard.blob).filename());
        kept = storage.cache().index_path(*shard.blob);
      }
    } catch (const SourceError&) {
      if (needs_cache) throw;
    }
    if (auto index = load_index(kept.empty() ? nullptr : storage.open_if_there(kept), shard)) {
      shard.index = std::move(*index);
      return;
    }
    shard.index = fetch_or_scan(shard);
    try {
      if (!kept.empty()) publish(kept, shard.index.serialize());
    } catch (const Error& error) {
      log::warning(concat("[TarDataset] the next run will scan again: ", error.what()));
    }
  });
  return shards;
}

void write_indexes_beside(Storage& storage, const std::string& pattern) {
  if (!scheme_of(pattern).empty())
    throw Error("cannot write beside '", without_secrets(pattern), "'; index a local copy");
  const auto shards = open_shards(storage, find_shards(storage, pattern));
  in_parallel(shards.size(), scans_at_once(storage, shards), [&](std::size_t i) {
    publish(shards[i].address + ".index", scan_shard(storage, shards[i], 0, false).serialize());
  });
}

}  // namespace tandem::detail
