#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/dataset.h"

namespace tandem {
namespace detail {
class TokenFiles;
}

struct TokenOptions {
  std::int64_t seq_len = 0;
  /// Reading a token that is not below this throws, with its file and offset.
  std::int64_t vocab_size = std::numeric_limits<std::int64_t>::max();
};

/// Windows of a token stream, for next-token prediction. All calls are local.
///
/// Sample i covers tokens i·T to i·T + T. Its fields "tokens" and "targets" are the first and the
/// last T of them, as int64.
class TokenDataset final : public Dataset {
 public:
  /// `path` is a text file, whose bytes are the tokens; a folder of text files, joined in the order
  /// of their paths; or a file of raw little-endian 16-bit tokens, which is any that ends in .bin
  /// or has a zero byte near its start.
  TokenDataset(const std::filesystem::path& path, const TokenOptions& options);

  /// The samples but for the last `fraction` of them, and those. Each part gets at least one.
  std::pair<TokenDataset, TokenDataset> split(double fraction) const;
  bool is_text() const;

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override;
  void read(std::int64_t index, const Sample& sample) const override;

 private:
  TokenOptions options_;
  std::shared_ptr<const detail::TokenFiles> files_;
  std::int64_t first_ = 0;
  std::int64_t size_ = 0;
};

}  // namespace tandem
