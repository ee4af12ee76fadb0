#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/order.h"
#include "data/storage/storage.h"
#include "data/tokens/token_files.h"
#include "tandem/token_options.h"

namespace tandem::detail {

/// Token files joined into one stream, and that cut into windows of seq_len + 1. Thread-safe.
class TokenWindows : public std::enable_shared_from_this<TokenWindows> {
 public:
  static std::shared_ptr<const TokenWindows> open(const std::string& path,
                                                  const TokenOptions& options);
  /// `name` is for messages.
  TokenWindows(std::string name, TokenOptions options, std::shared_ptr<Storage> storage,
               TokenFiles files);

  /// Null if there are no validation files.
  std::shared_ptr<const TokenWindows> validation() const;
  std::int64_t size() const { return size_; }
  std::int64_t seq_len() const { return options_.seq_len; }
  bool is_text() const { return files_.front().format.kind == TokenFormat::Kind::kText; }
  std::uint64_t digest() const;
  std::vector<DataFile> data_files() const;
  /// Reads a window. Throws, with the file and offset, on a token outside the vocabulary.
  void read(std::int64_t index, std::span<std::int64_t> tokens) const;
  /// The order of `count` windows from `first`; null for a plain shuffle.
  std::shared_ptr<const Order> order(std::int64_t first, std::int64_t count) const;

 private:
  /// With a `piece` of -1, a remote file is read past the cache.
  void read_tokens(std::int64_t start, std::span<std::int64_t> tokens, std::int64_t piece) const;
  std::size_t file_at(std::int64_t token) const;
  /// What a file has of a piece. A piece's last token is also the next one's first.
  Extent extent(std::size_t file, std::int64_t piece) const;
  void fetch(std::span<const std::int64_t> pieces) const;

  std::string name_;
  TokenOptions options_;
  std::shared_ptr<Storage> storage_;
  std::vector<TokenFile> files_;
  std::vector<TokenFile> validation_;
  std::vector<std::int64_t> starts_ = {0};  // of each file in the stream, and the stream's end
  std::int64_t size_ = 0;
  bool is_remote_ = false;
  std::int64_t windows_in_piece_ = 0;
  std::int64_t shuffle_window_ = 0;
};

}  // namespace tandem::detail
