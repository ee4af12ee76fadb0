#include "data/tar/tar_shards.h"

#include <algorithm>
#include <utility>

#include "data/checks.h"
#include "data/storage/address.h"
#include "data/window_order.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {

TarShards::TarShards(const std::string& pattern, std::int64_t shuffle_window,
                     const StorageOptions& options, HeldOut held_out)
    : storage_(std::make_unique<Storage>(options)), window_(shuffle_window) {
  if (window_ < 0) throw Error("shuffle_window is ", window_, "; use 0 or more");
  shards_ = index_shards(*storage_, pattern, held_out);
  const auto enough = piece_bytes(shards_);
  std::int64_t total = 0;
  std::int64_t largest = 0;
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const auto& shard = shards_[i];
    const auto& entries = shard.index.entries;
    for (std::size_t first = 0, last = 0; first < entries.size(); first = ++last) {
      const auto bytes = [&] { return entries[last].end() - entries[first].begin; };
      while (last + 1 < entries.size() && (shard.is_one_piece() || bytes() < enough)) ++last;
      auto& piece = pieces_.emplace_back(Piece{.shard = i, .first_entry = first});
      if (shard.is_one_piece()) {
        piece.extent = shard.whole();
      } else if (shard.blob->is_remote()) {
        piece.extent = {shard.blob, entries[first].begin, entries[last].end()};
      }
      uses_cache_ = uses_cache_ || piece.extent.blob != nullptr;
      starts_.push_back(starts_.back() + static_cast<std::int64_t>(last + 1 - first));
      total += bytes();
      largest = std::max(largest, bytes());
    }
  }
  if (size() == 0) {
    throw Error("'", without_secrets(pattern),
                "' has no samples; members need names like 0001.jpg and 0001.cls");
  }
  const auto each = total / size();
  window_ = std::clamp<std::int64_t>(window_ > 0 ? window_ : window_bytes(total) / each, 1, size());
  if (uses_cache_) storage_->check_room(total, window_ * each, largest);
}

std::size_t TarShards::piece_of(std::int64_t index) const {
  check_index("TarDataset", index, size());
  return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
}

const TarIndex::Entry& TarShards::entry(std::size_t piece, std::int64_t index) const {
  const auto& entries = shards_[pieces_[piece].shard].index.entries;
  return entries[pieces_[piece].first_entry + (index - starts_[piece])];
}

std::optional<std::int64_t> TarShards::label(std::int64_t index) const {
  const auto label = entry(piece_of(index), index).label;
  return label == TarIndex::kNoLabel ? std::nullopt : std::optional<std::int64_t>(label);
}

TarSample TarShards::read(std::int64_t index) const {
  const auto number = piece_of(index);
  const auto& [shard, first_entry, extent] = pieces_[number];
  const auto& place = entry(number, index);
  const auto source = extent.blob ? storage_->cache().open(extent) : shards_[shard].blob;
  std::shared_ptr<char[]> bytes(new char[place.bytes]);
  source->read(place.begin - extent.begin, bytes.get(), place.bytes);
  try {
    auto sample = parse(source->name(), {bytes.get(), static_cast<std::size_t>(place.bytes)});
    if (place.label != TarIndex::kNoLabel &&
        parse_label(sample.find("cls").value_or("")) != place.label)
      throw Error("'", source->name(), "' does not match its index; write that again");
    sample.memory_.push_back(std::move(bytes));
    return sample;
  } catch (const Error& error) {
    throw Error("in the sample at byte ", place.begin, ", ", error.what());
  }
}

std::uint64_t TarShards::digest() const {
  std::uint64_t hash = 0;
  for (const auto& shard : shards_) hash = combine(hash, shard.index.digest);
  return hash;
}

std::vector<DataFile> TarShards::data_files() const {
  std::vector<DataFile> files;
  files.reserve(shards_.size());
  for (const auto& shard : shards_) files.push_back(shard.blob->data_file());
  return files;
}

std::shared_ptr<const Order> TarShards::order() const {
  FetchPieces fetch;
  if (uses_cache_) {
    fetch = [self = shared_from_this()](std::span<const std::int64_t> pieces) {
      std::vector<Extent> extents;
      for (const auto piece : pieces) {
        if (const auto& extent = self->pieces_[piece].extent; extent.blob)
          extents.push_back(extent);
      }
      self->storage_->read_ahead(extents);
    };
  }
  return make_window_order(starts_, window_, std::move(fetch));
}

}  // namespace tandem::detail
