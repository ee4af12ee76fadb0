#include "tandem/token_dataset.h"

#include <algorithm>
#include <cmath>

#include "data/token_files.h"
#include "tandem/error.h"

namespace tandem {

TokenDataset::TokenDataset(const std::filesystem::path& path, const TokenOptions& options)
    : options_(options), files_(std::make_shared<detail::TokenFiles>(path)) {
  if (options.seq_len < 1)
    throw Error("[TokenDataset] seq_len is ", options.seq_len, "; use 1 or more");
  size_ = (files_->size() - 1) / options.seq_len;
  if (size_ == 0) {
    throw Error("[TokenDataset] '", path.string(), "' has ", files_->size(),
                " tokens, too few for one sequence of ", options.seq_len, " and its target");
  }
  // Data made for another vocabulary then fails at once, and on all ranks.
  std::vector<std::int64_t> start(std::min<std::int64_t>(files_->size(), 1 << 16));
  files_->read(0, start, options.vocab_size);
}

std::pair<TokenDataset, TokenDataset> TokenDataset::split(double fraction) const {
  if (std::isnan(fraction) || fraction <= 0 || fraction >= 1) {
    throw Error("[TokenDataset] the fraction to split off is ", fraction,
                "; use one between 0 and 1");
  }
  if (size_ < 2)
    throw Error(
        "[TokenDataset] a single sample cannot be split; use more data or shorter sequences");
  std::pair parts(*this, *this);
  parts.second.size_ =
      std::clamp<std::int64_t>(std::llround(fraction * static_cast<double>(size_)), 1, size_ - 1);
  parts.first.size_ = size_ - parts.second.size_;
  parts.second.first_ = first_ + parts.first.size_;
  return parts;
}

bool TokenDataset::is_text() const { return files_->is_text(); }

std::vector<Field> TokenDataset::fields() const {
  return {{"tokens", {options_.seq_len}, at::kLong}, {"targets", {options_.seq_len}, at::kLong}};
}

void TokenDataset::read(std::int64_t index, const Sample& sample) const {
  if (index < 0 || index >= size_)
    throw Error("[TokenDataset] there is no sample ", index, " in ", size_);
  std::vector<std::int64_t> window(options_.seq_len + 1);
  files_->read((first_ + index) * options_.seq_len, window, options_.vocab_size);
  std::copy(window.begin(), window.end() - 1, sample["tokens"].data_ptr<std::int64_t>());
  std::copy(window.begin() + 1, window.end(), sample["targets"].data_ptr<std::int64_t>());
}

}  // namespace tandem
