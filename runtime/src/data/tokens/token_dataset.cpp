#include "tandem/token_dataset.h"

#include <cstring>

#include "data/checks.h"
#include "data/fields.h"
#include "data/split.h"
#include "data/tokens/token_windows.h"
#include "tandem/error.h"

namespace tandem {

TokenDataset::TokenDataset(const std::filesystem::path& path, const TokenOptions& options)
    : TokenDataset(detail::TokenWindows::open(path, options)) {}

TokenDataset::TokenDataset(std::shared_ptr<const detail::TokenWindows> windows)
    : windows_(std::move(windows)), size_(windows_->size()) {}

std::optional<TokenDataset> TokenDataset::validation() const {
  auto windows = windows_->validation();
  if (!windows) return std::nullopt;
  TokenDataset part(std::move(windows));
  part.end_token_ = end_token_;
  return part;
}

std::pair<TokenDataset, TokenDataset> TokenDataset::split(double fraction) const {
  std::pair parts(*this, *this);
  parts.second.size_ = detail::split_off("TokenDataset", size_, fraction);
  parts.first.size_ = size_ - parts.second.size_;
  parts.second.first_ = first_ + parts.first.size_;
  return parts;
}

TokenDataset TokenDataset::with_boundaries(std::int64_t end_token) const {
  if (end_token < 0) throw Error("[TokenDataset] the end token is ", end_token, "; use 0 or more");
  auto same = *this;
  same.end_token_ = end_token;
  return same;
}

bool TokenDataset::is_text() const { return windows_->is_text(); }

std::vector<Field> TokenDataset::fields() const {
  const auto length = windows_->seq_len();
  if (end_token_)
    return {{"tokens", {length}, at::kLong, 0},
            {"targets", {length}, at::kLong, detail::kIgnoredTarget}};
  return {{"tokens", {length}, at::kLong}, {"targets", {length}, at::kLong}};
}

void TokenDataset::read(std::int64_t index, const Sample& sample) const {
  detail::check_index("TokenDataset", index, size_);
  const auto length = static_cast<std::size_t>(windows_->seq_len());
  const auto window = std::make_unique_for_overwrite<std::int64_t[]>(length + 1);
  windows_->read(first_ + index, {window.get(), length + 1});
  for (const int shift : {0, 1}) {
    const auto field = sample.values<std::int64_t>(shift == 0 ? "tokens" : "targets");
    if (field.size() != length)
      throw Error("[TokenDataset] a field has room for ", field.size(), " tokens, not ", length);
    std::memcpy(field.data(), &window[shift], field.size_bytes());
  }
  if (!end_token_) return;
  const auto targets = sample.values<std::int64_t>("targets");
  for (std::size_t i = 0; i < length; ++i) {
    if (window[i] != *end_token_) continue;
    targets[i] = detail::kIgnoredTarget;
    if (i + 1 < length) sample.start_document(static_cast<std::int64_t>(i) + 1);
  }
}

std::optional<std::int64_t> TokenDataset::sample_length(std::int64_t /*index*/) const {
  return windows_->seq_len();
}

std::string TokenDataset::fingerprint() const {
  return detail::concat(
      "of ", windows_->seq_len(), " tokens from ", first_, " in ", std::hex, windows_->digest(),
      end_token_ ? detail::concat(" with document boundaries at token ", *end_token_) : "");
}

std::shared_ptr<const Order> TokenDataset::order() const { return windows_->order(first_, size_); }

std::vector<DataFile> TokenDataset::data_files() const { return windows_->data_files(); }

}  // namespace tandem
