#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "tandem/data_file.h"

namespace tandem::detail {

/// Files such as chat_00000.safetensors. Each has "tokens", a "mask" that is 1 for those
/// that count, and the "offsets" at which its conversations start and the last one ends.
class ChatShards {
 public:
  struct Conversation {
    std::vector<std::int64_t> tokens;
    std::vector<std::uint8_t> mask;
  };

  /// Checks all offsets.
  explicit ChatShards(const std::vector<std::filesystem::path>& paths);

  std::int64_t size() const { return size_; }
  /// The tokens of each conversation.
  const std::vector<std::int32_t>& lengths() const { return lengths_; }
  /// Up to `most` tokens. Throws, with the file and offset, on one that is not below `vocab_size`.
  Conversation read(std::int64_t index, std::int64_t most, std::int64_t vocab_size) const;
  /// Covers all lengths, and the tokens and masks of some conversations.
  std::string fingerprint() const;
  const std::vector<DataFile>& data_files() const { return data_files_; }
  /// Whether any of `count` conversations from `first` has a target that counts among its first
  /// `most` tokens. It stops at the first that does.
  bool has_target(std::int64_t first, std::int64_t count, std::int64_t most) const;

 private:
  struct Shard {
    std::int64_t first;
    std::filesystem::path path;
    // Without their file, since a large set has more than may be open.
    StoredTensor tokens;
    StoredTensor mask;
    StoredTensor offsets;
  };

  void add(const std::filesystem::path& path);

  std::vector<Shard> shards_;
  std::vector<DataFile> data_files_;
  std::vector<std::int32_t> lengths_;
  std::int64_t size_ = 0;
  std::uint64_t hash_of_lengths_ = 0;
};

}  // namespace tandem::detail
