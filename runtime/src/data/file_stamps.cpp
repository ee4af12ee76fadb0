#include "data/file_stamps.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "data/storage/address.h"
#include "data/storage/blob.h"
#include "data/storage/local.h"
#include "data/storage/parallel.h"
#include "io/bytes.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kStampBytes = 16;
// On a network file system each `stat` is a round trip.
constexpr std::size_t kStatThreads = 16;

std::uint64_t path_at(std::string_view stamps, std::size_t file) {
  return little_endian(stamps.substr(file * kStampBytes, 8));
}

std::uint64_t version_at(std::string_view stamps, std::size_t file) {
  return little_endian(stamps.substr((file * kStampBytes) + 8, 8));
}

// A file that cannot be read is left for the loader to report or skip.
std::string version_on_disk(const std::string& path) try {
  return open_local(path)->data_file().version;
} catch (const Error&) {
  return {};
}

/// Gives a path one spelling, whatever the working folder and the links on the way to its folder.
class PathResolver {
 public:
  std::string resolve(const std::string& path) {
    if (!scheme_of(path).empty()) return path;
    const auto name = path.rfind('/') + 1;
    if (resolved_.empty() || folder_ != std::string_view(path).substr(0, name)) {
      folder_ = path.substr(0, name);
      std::error_code error;
      resolved_ = fs::canonical(folder_ + '.', error);
      if (error) resolved_ = folder_;
    }
    return resolved_ / path.substr(name);
  }

 private:
  std::string folder_;
  fs::path resolved_;
};

}  // namespace

// Checkpoints store these hashes, so what goes into them may never change.
FileStamps::FileStamps(List list) : list_(std::move(list)) {
  auto files = list_();
  in_parallel(files.size(), kStatThreads, [&](std::size_t i) {
    if (files[i].version.empty()) files[i].version = version_on_disk(files[i].path);
  });
  PathResolver paths;
  bytes_.reserve(files.size() * kStampBytes);
  for (const auto& file : files) {
    append_little_endian(bytes_, hash_bytes(paths.resolve(file.path)));
    append_little_endian(bytes_, hash_bytes(file.version));
  }
}

FileStamps::Edited FileStamps::edited_since(int count,
                                            const std::function<std::string(int)>& record) const {
  struct Candidate {
    std::size_t file;
    bool differs = false;
  };
  std::unordered_map<std::uint64_t, Candidate> unmatched;
  for (std::size_t i = 0; i < bytes_.size() / kStampBytes; ++i)
    unmatched.try_emplace(path_at(bytes_, i), Candidate{i});
  for (int nth = 0; nth < count && !unmatched.empty(); ++nth) {
    const auto then = record(nth);
    if (then.empty()) continue;
    for (std::size_t i = 0; i < then.size() / kStampBytes; ++i) {
      const auto found = unmatched.find(path_at(then, i));
      if (found == unmatched.end()) continue;
      found->second.differs = true;
      if (version_at(then, i) == version_at(bytes_, found->second.file)) unmatched.erase(found);
    }
    std::erase_if(unmatched, [](const auto& item) { return !item.second.differs; });  // moved
  }
  Edited edited;
  std::size_t first = bytes_.size();
  for (const auto& [path, candidate] : unmatched) {
    if (!candidate.differs) continue;
    ++edited.count;
    first = std::min(first, candidate.file);
  }
  if (edited.count > 0) edited.first = list_().at(first).path;
  return edited;
}

}  // namespace tandem::detail
