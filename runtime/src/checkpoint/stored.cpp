#include "checkpoint/stored.h"

#include <algorithm>
#include <utility>

#include "io/checksum.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kReadChunk = 1 << 20;
// Well below the usual limit on open files.
constexpr std::size_t kMostOpen = 256;

Manifest read_manifest(const std::filesystem::path& path) {
  const InputFile file(path);
  try {
    if (file.size() > Manifest::kLargest)
      throw Error("it is over ", Manifest::kLargest >> 20, " MiB long");
    auto manifest = Manifest::parse(file.head(file.size()));
    manifest.check_complete();
    return manifest;
  } catch (const NewerFormat& error) {
    throw NewerFormat("cannot read '", path.string(), "': ", error.what());
  } catch (const CannotRead&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw Error("'", path.string(), "' is damaged: ", error.what());
  }
}

}  // namespace

StoredCheckpoint::StoredCheckpoint(std::filesystem::path path)
    : path_(std::move(path)), manifest_(read_manifest(path_ / Manifest::kName)) {}

void StoredCheckpoint::verify(int share, int shares) {
  for (const auto& [name, file] : manifest_.files) {
    if (share == 0 && name.starts_with(Manifest::kAttached)) verify_content(name, file);
  }
  for (int rank = share; rank < manifest_.ranks; rank += shares) {
    const auto name = Manifest::part_name(rank);
    verify_content(name, manifest_.files.at(name));
    for (const auto& [key, tensor] : manifest_.tensors) {
      if (tensor.per_rank) part(key, rank);
      const auto range = std::ranges::lower_bound(tensor.ranges, rank, {}, &Manifest::Range::rank);
      if (range != tensor.ranges.end() && range->rank == rank) part(tensor, *range);
    }
  }
}

void StoredCheckpoint::verify_content(const std::string& name,
                                      const Manifest::File& expected) const {
  const InputFile file(path_ / name);
  if (file.size() != expected.bytes) {
    throw Error("'", file.path().string(), "' is damaged: it has ", file.size(),
                " bytes in place of ", expected.bytes);
  }
  Checksum checksum;
  std::string chunk;
  for (std::int64_t offset = 0; offset < file.size(); offset += kReadChunk) {
    chunk.resize(std::min(kReadChunk, file.size() - offset));
    file.read(offset, chunk.data(), std::ssize(chunk));
    checksum.add(chunk);
  }
  if (checksum.digits() != expected.checksum)
    throw Error("'", file.path().string(), "' is damaged: its checksum does not match");
}

const StoredTensor& StoredCheckpoint::part(const std::string& name, int rank) {
  const auto path = path_ / Manifest::part_name(rank);
  if (!open_parts_.contains(rank)) {
    if (open_parts_.size() == kMostOpen) open_parts_.erase(std::prev(open_parts_.end()));
    open_parts_.emplace(rank, open_safetensors(path));
  }
  const auto& tensors = open_parts_.at(rank);
  const auto found = tensors.find(name);
  if (found == tensors.end())
    throw Error("'", path.string(), "' is damaged: it lacks '", name, "'");
  return found->second;
}

const StoredTensor& StoredCheckpoint::part(const Manifest::Tensor& tensor,
                                           const Manifest::Range& range) {
  const auto& stored = part(tensor.name, range.rank);
  if (stored.dtype != tensor.dtype || stored.count() != range.end - range.begin) {
    throw Error("'", stored.file->path().string(), "' is damaged: '", tensor.name,
                "' is not as the manifest says");
  }
  return stored;
}

void StoredCheckpoint::read(const Manifest::Tensor& tensor, std::int64_t begin, std::int64_t count,
                            void* to) {
  for (const auto& range : tensor.ranges) {
    const auto first = std::max(begin, range.begin);
    const auto last = std::min(begin + count, range.end);
    if (first >= last) continue;
    part(tensor, range)
        .read(first - range.begin, last - first,
              static_cast<char*>(to) + ((first - begin) * tensor.width()));
  }
}

Texts StoredCheckpoint::attached_files() const {
  Texts files;
  for (const auto& [name, file] : manifest_.files) {
    if (name.starts_with(Manifest::kAttached))
      files[name.substr(Manifest::kAttached.size())] = InputFile(path_ / name).head(file.bytes);
  }
  return files;
}

}  // namespace tandem::detail
