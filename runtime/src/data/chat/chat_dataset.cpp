#include "tandem/chat_dataset.h"

#include <algorithm>

#include "data/chat/chat_files.h"
#include "data/chat/chat_shards.h"
#include "data/checks.h"
#include "data/fields.h"
#include "data/split.h"
#include "tandem/error.h"

namespace tandem {
namespace {

std::string no_target_message(const std::string& part, const std::filesystem::path& path,
                              const ChatDataset& chats, std::int64_t seq_len) {
  const auto [cut, longest] = chats.overlong();
  return detail::concat(
      "[ChatDataset] nothing counts in ", part, ' ', chats.size(), " conversation(s) of '",
      path.string(), "': ",
      cut == 0 ? "they have no answer to learn"
               : detail::concat("no answer starts within seq_len (--seq-len) ", seq_len,
                                "; raise it, to ", longest, " for the longest"));
}

}  // namespace

bool ChatDataset::is_at(const std::filesystem::path& path) { return detail::has_chat_files(path); }

ChatDataset::ChatDataset(const std::filesystem::path& path, const TokenOptions& options)
    : path_(path), options_(options), limit_(options.seq_len) {
  if (options.seq_len < 1)
    throw Error("[ChatDataset] seq_len is ", options.seq_len, "; use 1 or more");
  const auto files = detail::find_chat_files(path, options);
  has_validation_ = files.has_validation;
  shards_ = std::make_shared<detail::ChatShards>(files.paths);
  for (const std::int64_t tokens : shards_->lengths()) {
    overlong_.longest = std::max(overlong_.longest, tokens - 1);
    if (tokens - 1 > options.seq_len) ++overlong_.count;
  }
  size_ = shards_->size();
  if (size_ == 0) throw Error("[ChatDataset] '", path.string(), "' has no conversations");
  shards_->read(0, options.seq_len + 1, options.vocab_size);  // another vocabulary fails at once
  check_has_target("the");
}

void ChatDataset::check_has_target(const std::string& part) const {
  if (shards_->has_target(first_, size_, options_.seq_len + 1)) return;
  throw Error(no_target_message(part, path_, *this, options_.seq_len));
}

std::optional<ChatDataset> ChatDataset::validation() const {
  if (!has_validation_) return std::nullopt;
  auto options = options_;
  options.held_out = HeldOut::kPrefer;
  return ChatDataset(path_, options);
}

std::pair<ChatDataset, ChatDataset> ChatDataset::split(double fraction) const {
  std::pair parts(*this, *this);
  parts.second.size_ = detail::split_off("ChatDataset", size_, fraction);
  parts.first.size_ = size_ - parts.second.size_;
  parts.second.first_ = first_ + parts.first.size_;
  parts.first.check_has_target("the first");
  const auto most = options_.seq_len + 1;
  if (shards_->has_target(parts.second.first_, parts.second.size_, most)) return parts;

  // Growing the part silently could validate a resumed run on what it has already trained on.
  auto last = parts.first.size_ - 1;
  while (!shards_->has_target(first_ + last, 1, most)) --last;
  const double enough = static_cast<double>(size_ - last) / static_cast<double>(size_);
  throw Error(no_target_message("the last", path_, parts.second, options_.seq_len),
              ". That is the part to validate on; ",
              shards_->has_target(first_, last, most)
                  ? detail::concat("split off more (--val-fraction ", enough, "), ")
                  : "",
              "validate on other data (--val-data), or do without (--val-fraction 0)");
}

ChatDataset ChatDataset::trimmed() const {
  auto same = *this;
  same.limit_ = std::min(limit_, overlong_.longest);
  return same;
}

std::vector<Field> ChatDataset::fields() const {
  return {{"tokens", {limit_}, at::kLong, 0},
          {"targets", {limit_}, at::kLong, detail::kIgnoredTarget}};
}

void ChatDataset::read(std::int64_t index, const Sample& sample) const {
  detail::check_index("ChatDataset", index, size_);
  const auto [ids, mask] = shards_->read(first_ + index, options_.seq_len + 1, options_.vocab_size);
  const auto length = std::ssize(ids) - 1;
  sample.set_length("tokens", length);
  sample.set_length("targets", length);
  const auto tokens = sample.values<std::int64_t>("tokens");
  const auto targets = sample.values<std::int64_t>("targets");
  for (std::int64_t i = 0; i < length; ++i) {
    tokens[i] = ids[i];
    targets[i] = mask[i + 1] != 0 ? ids[i + 1] : detail::kIgnoredTarget;
  }
}

std::optional<std::int64_t> ChatDataset::sample_length(std::int64_t index) const {
  detail::check_index("ChatDataset", index, size_);
  return std::min<std::int64_t>(shards_->lengths()[first_ + index] - 1, options_.seq_len);
}

std::string ChatDataset::fingerprint() const {
  return detail::concat("of chat ", shards_->fingerprint(), " from ", first_);
}

std::vector<DataFile> ChatDataset::data_files() const { return shards_->data_files(); }

}  // namespace tandem
