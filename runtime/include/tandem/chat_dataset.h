#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/dataset.h"
#include "tandem/token_options.h"

namespace tandem {
namespace detail {
class ChatShards;
}

/// Conversations as `launch/tokenize --chat` writes them, for instruction tuning. All calls are
/// local.
///
/// A sample is one conversation, so under causal attention none sees another. Its fields "tokens"
/// and "targets" are as long as it is, up to `seq_len`. A target that does not count is -100, which
/// libtorch's losses ignore.
class ChatDataset final : public Dataset {
 public:
  /// Whether `path` is such a folder, one of its shards, or a folder of such folders.
  static bool is_at(const std::filesystem::path& path);
  /// Throws if no target counts within `seq_len`, as `split` does for either part.
  ChatDataset(const std::filesystem::path& path, const TokenOptions& options);

  /// The folders that were left out as validation data, if there are any.
  std::optional<ChatDataset> validation() const;
  /// Two parts, of which the second is the last `fraction` of the samples. Each gets at least one.
  std::pair<ChatDataset, ChatDataset> split(double fraction) const;
  /// The same samples, in fields that are no longer than the folder's longest conversation. That
  /// lowers what a loader reserves, and the most tokens in a packed row.
  ChatDataset trimmed() const;

  /// The folder's conversations that do not fit `seq_len`, and so lose their ends.
  struct Overlong {
    std::int64_t count = 0;
    /// The `seq_len` that all would fit.
    std::int64_t longest = 0;
  };
  Overlong overlong() const { return overlong_; }

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override;
  void read(std::int64_t index, const Sample& sample) const override;
  std::string fingerprint() const override;
  std::vector<DataFile> data_files() const override;
  std::optional<std::int64_t> sample_length(std::int64_t index) const override;

 private:
  void check_has_target(const std::string& part) const;

  std::filesystem::path path_;
  TokenOptions options_;
  std::int64_t limit_;
  bool has_validation_ = false;
  std::shared_ptr<const detail::ChatShards> shards_;
  Overlong overlong_;
  std::int64_t first_ = 0;
  std::int64_t size_;
};

}  // namespace tandem
