#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "checkpoint/manifest.h"

namespace tandem::detail {

/// A checkpoint on the disk. Errors name the file.
class StoredCheckpoint {
 public:
  /// Reads the manifest.
  explicit StoredCheckpoint(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }

  /// Reads whole files, and throws unless they match the manifest. With `shares` callers, each
  /// passes its own `share` from 0 on, and each file is read once.
  void verify(int share = 0, int shares = 1);

  /// A tensor in the file of `rank`. That of a sharded tensor is the rank's range, flattened.
  const StoredTensor& part(const std::string& name, int rank);
  /// Reads `count` elements of a sharded tensor from `begin` on, whichever files they are in.
  void read(const Manifest::Tensor& tensor, std::int64_t begin, std::int64_t count, void* to);
  /// The files that go with the weights, by name.
  Texts attached_files() const;

 private:
  void verify_content(const std::string& name, const Manifest::File& expected) const;
  const StoredTensor& part(const Manifest::Tensor& tensor, const Manifest::Range& range);

  std::filesystem::path path_;
  Manifest manifest_;
  std::map<int, StoredTensors> open_parts_;
};

}  // namespace tandem::detail
