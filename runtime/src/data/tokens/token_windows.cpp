#include "data/tokens/token_windows.h"

#include <algorithm>
#include <utility>

#include "data/checks.h"
#include "data/storage/address.h"
#include "data/window_order.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {

std::shared_ptr<const TokenWindows> TokenWindows::open(const std::string& path,
                                                       const TokenOptions& options) try {
  check_range("seq_len", options.seq_len, 1, 1 << 30);
  if (options.vocab_size < 1) throw Error("vocab_size is ", options.vocab_size, "; use 1 or more");
  if (options.shuffle_window < 0)
    throw Error("shuffle_window is ", options.shuffle_window, "; use 0 or more");
  auto storage = std::make_shared<Storage>(options.storage);
  auto files = find_token_files(*storage, path, options);
  return std::make_shared<TokenWindows>(concat("'", without_secrets(path), "'"), options,
                                        std::move(storage), std::move(files));
} catch (const Error& error) {
  throw Error("[TokenDataset] ", error.what());
}

TokenWindows::TokenWindows(std::string name, TokenOptions options, std::shared_ptr<Storage> storage,
                           TokenFiles files)
    : name_(std::move(name)),
      options_(std::move(options)),
      storage_(std::move(storage)),
      files_(std::move(files.training)),
      validation_(std::move(files.validation)) {
  std::erase_if(files_, [](const TokenFile& file) { return file.count() == 0; });
  if (files_.empty()) throw Error(name_, " is empty");
  std::int64_t bytes = 0;
  for (const auto& file : files_) {
    starts_.push_back(starts_.back() + file.count());
    bytes += file.count() * file.format.width;
    is_remote_ = is_remote_ || file.blob->is_remote();
  }
  size_ = (starts_.back() - 1) / seq_len();
  if (size_ == 0) {
    throw Error(name_, " has ", starts_.back(), " tokens, too few for one sequence of ", seq_len(),
                " and its target");
  }
  const auto each = bytes / size_;
  windows_in_piece_ = std::max<std::int64_t>(1, piece_bytes(bytes) / each);
  shuffle_window_ = std::min(options_.shuffle_window, size_);
  if (is_remote_) {
    if (shuffle_window_ == 0)
      shuffle_window_ = std::max<std::int64_t>(1, window_bytes(bytes) / each);
    storage_->check_room(bytes, shuffle_window_ * each, windows_in_piece_ * each);
  }
  // Data made for another vocabulary then fails at once, and on all ranks.
  std::vector<std::int64_t> start(
      std::min<std::int64_t>(starts_.back(), is_remote_ ? 256 : 1 << 16));
  read_tokens(0, start, -1);
}

std::shared_ptr<const TokenWindows> TokenWindows::validation() const try {
  if (validation_.empty()) return nullptr;
  return std::make_shared<TokenWindows>("the validation data of " + name_, options_, storage_,
                                        TokenFiles{.training = validation_});
} catch (const Error& error) {
  throw Error("[TokenDataset] ", error.what());
}

std::uint64_t TokenWindows::digest() const {
  std::uint64_t hash = 0;
  for (const auto& file : files_)
    hash = combine(combine(combine(hash, file.count()), file.format.width), file.format.digest);
  return hash;
}

std::vector<DataFile> TokenWindows::data_files() const {
  std::vector<DataFile> files;
  files.reserve(files_.size());
  for (const auto& file : files_) files.push_back(file.source);
  return files;
}

void TokenWindows::read(std::int64_t index, std::span<std::int64_t> tokens) const {
  read_tokens(index * seq_len(), tokens, index / windows_in_piece_);
}

std::size_t TokenWindows::file_at(std::int64_t token) const {
  return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
}

Extent TokenWindows::extent(std::size_t file, std::int64_t piece) const {
  const auto byte_at = [&](std::int64_t token) {
    const auto& format = files_[file].format;
    const auto within = std::clamp(token, starts_[file], starts_[file + 1]) - starts_[file];
    return format.offset + (within * format.width);
  };
  const auto tokens = windows_in_piece_ * seq_len();
  return {files_[file].blob, byte_at(piece * tokens), byte_at(((piece + 1) * tokens) + 1)};
}

void TokenWindows::read_tokens(std::int64_t start, std::span<std::int64_t> tokens,
                               std::int64_t piece) const {
  for (auto i = file_at(start); !tokens.empty(); ++i) {
    const auto& blob = files_[i].blob;
    const auto& format = files_[i].format;
    const auto part = tokens.first(std::min(starts_[i + 1] - start, std::ssize(tokens)));
    const auto offset = format.offset + ((start - starts_[i]) * format.width);
    if (piece >= 0 && blob->is_remote()) {
      const auto kept = extent(i, piece);
      storage_->cache().open(kept)->read(offset - kept.begin, part.data(),
                                         std::ssize(part) * format.width);
    } else {
      blob->read(offset, part.data(), std::ssize(part) * format.width);
    }
    widen(format, part.data(), part);

    // In a loop without a branch, which the compiler can vectorise.
    const auto last = static_cast<std::uint64_t>(options_.vocab_size - 1);
    const auto outside = [last](std::uint64_t token) { return (token | (last - token)) >> 63; };
    std::uint64_t any = 0;
    for (const auto token : part) any |= outside(token);
    if (any != 0) {
      const auto stray = std::ranges::find_if(part, outside);
      throw Error("'", blob->name(), "' has token ", *stray, " at byte ",
                  offset + ((stray - part.begin()) * format.width), ", outside the vocabulary of ",
                  options_.vocab_size);
    }
    tokens = tokens.subspan(part.size());
    start += std::ssize(part);
  }
}

void TokenWindows::fetch(std::span<const std::int64_t> pieces) const {
  std::vector<Extent> extents;
  const auto tokens = windows_in_piece_ * seq_len();
  for (const auto piece : pieces) {
    for (auto i = file_at(piece * tokens); i < files_.size() && starts_[i] <= (piece + 1) * tokens;
         ++i) {
      if (files_[i].blob->is_remote()) extents.push_back(extent(i, piece));
    }
  }
  storage_->read_ahead(extents);
}

std::shared_ptr<const Order> TokenWindows::order(std::int64_t first, std::int64_t count) const {
  if (shuffle_window_ == 0) return nullptr;
  std::vector<std::int64_t> starts;
  for (std::int64_t start = 0; start < size_ + windows_in_piece_; start += windows_in_piece_)
    starts.push_back(std::clamp<std::int64_t>(start - first, 0, count));
  FetchPieces fetch;
  if (is_remote_) fetch = [self = shared_from_this()](auto pieces) { self->fetch(pieces); };
  return make_window_order(std::move(starts), shuffle_window_, std::move(fetch));
}

}  // namespace tandem::detail
