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
class TokenWindows;
}

/// Windows of a token stream, for next-token prediction. All calls are local.
///
/// Sample i covers tokens i·T to i·T + T. Its fields "tokens" and "targets" are the first and the
/// last T of them, as int64.
class TokenDataset final : public Dataset {
 public:
  /// `path` is a file, a folder, a pattern with braces or wildcards, or such an http, https or s3
  /// URL. Its files are joined in order. Each is text, whose bytes are the tokens, or holds raw,
  /// llm.c, Megatron or NumPy tokens, and may be gzipped.
  TokenDataset(const std::filesystem::path& path, const TokenOptions& options);

  /// The files that were left out as validation data, if there are any.
  std::optional<TokenDataset> validation() const;
  /// Two parts, of which the second is the last `fraction` of the samples. Each gets at least one.
  std::pair<TokenDataset, TokenDataset> split(double fraction) const;
  /// The same windows as documents that each end with `end_token`, for `LoaderOptions::pack`. That
  /// token's target, which is the next document's first token, becomes -100.
  TokenDataset with_boundaries(std::int64_t end_token) const;
  bool is_text() const;

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override;
  void read(std::int64_t index, const Sample& sample) const override;
  std::string fingerprint() const override;
  std::shared_ptr<const Order> order() const override;
  std::vector<DataFile> data_files() const override;
  std::optional<std::int64_t> sample_length(std::int64_t index) const override;

 private:
  explicit TokenDataset(std::shared_ptr<const detail::TokenWindows> windows);

  std::shared_ptr<const detail::TokenWindows> windows_;
  std::int64_t first_ = 0;
  std::int64_t size_ = 0;
  std::optional<std::int64_t> end_token_;
};

}  // namespace tandem
