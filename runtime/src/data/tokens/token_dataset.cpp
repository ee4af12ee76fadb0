#include "tandem/token_dataset.h"

#include <cstring>

#include "data/checks.h"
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
  return TokenDataset(std::move(windows));
}

std::pair<TokenDataset, TokenDataset> TokenDataset::split(double fraction) const {
  std::pair parts(*this, *this);
  parts.second.size_ = detail::split_off("TokenDataset", size_, fraction);
  parts.first.size_ = size_ - parts.second.size_;
  parts.second.first_ = first_ + parts.first.size_;
  return parts;
}

bool TokenDataset::is_text() const { return windows_->is_text(); }

std::vector<Field> TokenDataset::fields() const {
  const auto length = windows_->seq_len();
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
}

std::string TokenDataset::fingerprint() const {
  return detail::concat("of ", windows_->seq_len(), " tokens from ", first_, " in ", std::hex,
                        windows_->digest());
}

std::shared_ptr<const Order> TokenDataset::order() const { return windows_->order(first_, size_); }

std::vector<DataFile> TokenDataset::data_files() const { return windows_->data_files(); }

}  // namespace tandem
