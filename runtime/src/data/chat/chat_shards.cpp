#include "data/chat/chat_shards.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <limits>
#include <set>
#include <utility>

#include "data/storage/local.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

StoredTensor vector_in(const StoredTensors& tensors, const std::string& name,
                       const std::set<std::string>& dtypes) {
  const auto found = tensors.find(name);
  if (found == tensors.end() || found->second.shape.size() != 1 ||
      !dtypes.contains(found->second.dtype))
    throw Error("it has no vector '", name, "' of ", *dtypes.begin());
  return found->second;
}

}  // namespace

ChatShards::ChatShards(const std::vector<fs::path>& paths) {
  for (const auto& path : paths) add(path);
}

void ChatShards::add(const fs::path& path) try {
  constexpr std::int64_t kChunk = 1 << 16;
  data_files_.push_back(open_local(path)->data_file());
  const auto tensors = open_safetensors(path);
  Shard shard{size_, path, vector_in(tensors, "tokens", {"U16", "U32"}),
              vector_in(tensors, "mask", {"U8"}), vector_in(tensors, "offsets", {"I64"})};
  std::int64_t start = 0;
  std::vector<std::int64_t> ends;
  for (std::int64_t done = 0; done < shard.offsets.count(); done += kChunk) {
    ends.resize(std::min(kChunk, shard.offsets.count() - done));
    shard.offsets.read(done, std::ssize(ends), ends.data());
    if (done == 0 && ends[0] != 0) throw Error("its offsets do not start at 0");
    for (std::size_t i = done == 0 ? 1 : 0; i < ends.size(); start = ends[i++], ++size_) {
      if (ends[i] < start || ends[i] - start < 2)
        throw Error("conversation ", size_ - shard.first, " has fewer than two tokens");
      if (!std::in_range<std::int32_t>(ends[i] - start))
        throw Error("conversation ", size_ - shard.first, " has over two billion tokens");
      lengths_.push_back(static_cast<std::int32_t>(ends[i] - start));
      hash_of_lengths_ = combine(hash_of_lengths_, ends[i] - start);
    }
  }
  if (start != shard.tokens.count() || start != shard.mask.count())
    throw Error("its tokens, mask and offsets do not end together");
  shard.tokens.file = shard.mask.file = shard.offsets.file = nullptr;
  shards_.push_back(std::move(shard));
} catch (const Error& error) {
  throw Error("[ChatDataset] '", path.string(), "': ", error.what());
}

ChatShards::Conversation ChatShards::read(std::int64_t index, std::int64_t most,
                                          std::int64_t vocab_size) const {
  Shard shard = *(std::ranges::upper_bound(shards_, index, {}, &Shard::first) - 1);
  shard.tokens.file = shard.mask.file = shard.offsets.file =
      std::make_shared<InputFile>(shard.path);
  std::int64_t bounds[2] = {};
  shard.offsets.read(index - shard.first, 2, bounds);
  if (bounds[0] < 0 || bounds[1] <= bounds[0] || bounds[1] > shard.tokens.count())
    throw Error("'", shard.path.string(), "' has changed since it was opened");
  const auto count = std::min(most, bounds[1] - bounds[0]);
  const int width = shard.tokens.width();
  std::vector<char> bytes(count * width);
  shard.tokens.read(bounds[0], count, bytes.data());
  Conversation conversation{std::vector<std::int64_t>(count), std::vector<std::uint8_t>(count)};
  shard.mask.read(bounds[0], count, conversation.mask.data());
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(&conversation.tokens[i], &bytes[i * width], width);
    if (conversation.tokens[i] < vocab_size) continue;
    throw Error("'", shard.path.string(), "' has token ", conversation.tokens[i], " at byte ",
                shard.tokens.offset + ((bounds[0] + i) * width), ", outside the vocabulary of ",
                vocab_size);
  }
  return conversation;
}

bool ChatShards::has_target(std::int64_t first, std::int64_t count, std::int64_t most) const {
  for (auto index = first; index < first + count; ++index) {
    const auto mask = read(index, most, std::numeric_limits<std::int64_t>::max()).mask;
    if (std::any_of(mask.begin() + 1, mask.end(), std::identity())) return true;
  }
  return false;
}

std::string ChatShards::fingerprint() const {
  constexpr std::int64_t kSamples = 64;
  std::uint64_t hash = hash_of_lengths_;
  for (std::int64_t index = 0; index < size_; index += (size_ / kSamples) + 1) {
    const auto [tokens, mask] = read(index, 4096, std::numeric_limits<std::int64_t>::max());
    for (std::size_t i = 0; i < tokens.size(); ++i) hash = combine(hash, (2 * tokens[i]) + mask[i]);
  }
  return concat(std::hex, hash);
}

}  // namespace tandem::detail
