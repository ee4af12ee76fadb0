#include "train/token_opener.h"

#include <algorithm>
#include <limits>
#include <set>
#include <type_traits>

#include "tandem/log.h"

namespace tandem::detail {

std::vector<models::TokenFolder> folders_of(
    const std::vector<std::shared_ptr<const Dataset>>& sets) {
  std::vector<std::string> paths;
  for (const auto& set : sets) {
    if (!set) continue;
    for (const auto& file : set->data_files()) paths.push_back(file.path);
  }
  return models::token_folders(paths);
}

TokenOpener::TokenOpener(const World& world, const train::TokenFlags& flags,
                         const TokenDemands& demands)
    : warns_(world.rank() == 0),
      flags_(flags),
      demands_(demands),
      options_{.seq_len = flags.seq_len, .vocab_size = demands.vocab_size} {
  options_.storage.cache_bytes = flags.cache_size.value_or(options_.storage.cache_bytes);
  options_.storage.allow_missing_shards = flags.allow_missing_shards;
  if (flags.token_dtype == "u16") options_.raw_dtype = TokenDtype::kUInt16;
  if (flags.token_dtype == "u32") options_.raw_dtype = TokenDtype::kUInt32;
}

template <typename Set>
TokenParts TokenOpener::open_as(const std::string& path, const TokenOptions& options,
                                std::optional<double> fraction) const {
  const Set opened(path, options);
  const auto all = std::make_shared<const Set>(prepared(opened, path));
  TokenParts parts{all};
  if constexpr (std::is_same_v<Set, TokenDataset>) {
    parts.is_text = all->is_text();
  } else {
    parts.longest = all->overlong().longest;
  }
  if (!fraction) return parts;
  if (const auto own = all->validation()) {
    parts.validation = std::make_shared<Set>(parts.is_text ? *own : prepared(*own, path));
  } else if (*fraction > 0) {
    const auto [first, last] = all->split(*fraction);
    parts.training = std::make_shared<Set>(first);
    parts.validation = std::make_shared<Set>(last);
  }
  return parts;
}

TokenParts TokenOpener::open(const std::string& path, HeldOut held_out,
                             std::optional<double> fraction) const {
  auto options = options_;
  options.held_out = held_out;
  if (!ChatDataset::is_at(path)) return open_as<TokenDataset>(path, options, fraction);
  if (may_grow()) {
    constexpr std::int64_t kAny = std::numeric_limits<std::int32_t>::max();
    options.seq_len = std::max(flags_.seq_len, std::min(demands_.context.value_or(kAny), kAny));
  }
  return open_as<ChatDataset>(path, options, fraction);
}

void TokenOpener::grow_to(std::int64_t longest) {
  if (may_grow()) options_.seq_len = std::max(options_.seq_len, longest);
}

ChatDataset TokenOpener::prepared(const ChatDataset& chats, const std::string& path) const {
  if (const auto [count, longest] = chats.overlong(); count > 0) {
    const auto problem =
        concat(count, " of ", chats.size(), " conversations in '", path, "' are longer than ");
    if (may_grow()) {
      const auto context = demands_.context.value_or(0);
      throw Error(problem, "the model's max_position_embeddings, ", context, ". Pass --seq-len ",
                  context, " to cut off their ends, or --seq-len ", longest, " to keep them whole");
    }
    if (!flags_.seq_len_given) {
      throw Error(problem, "--seq-len ", flags_.seq_len, ", the default. Pass --seq-len ", longest,
                  " to keep them whole, or a smaller one to cut off their ends");
    }
    if (warns_) {
      log::warning(concat(problem, "--seq-len ", flags_.seq_len,
                          " and lose their ends; the longest needs ", longest));
    }
  }
  // A packed row then needs no more memory than a padded micro-batch could, whatever --seq-len is.
  return flags_.can_pack ? chats.trimmed() : chats;
}

TokenDataset TokenOpener::prepared(const TokenDataset& tokens, const std::string& path) const {
  if (tokens.is_text() && demands_.has_own_tokens) {
    throw Error(
        "the data is raw text, but this model's tokens are not bytes. Make tokens with "
        "launch/tokenize --model MODEL --out TOKENS FILE..., and pass --data TOKENS");
  }
  if (tokens.is_text() && options_.vocab_size > 256 && warns_) {
    log::info(concat("raw text is read as bytes, which are 256 of the model's ",
                     options_.vocab_size, " tokens; launch/tokenize makes real ones"));
  }
  return flags_.document_boundaries ? tokens.with_boundaries(end_token_of(tokens, path)) : tokens;
}

std::int64_t TokenOpener::end_token_of(const TokenDataset& tokens, const std::string& path) const {
  if (const auto given = flags_.end_token) {
    if (*given < options_.vocab_size) return *given;
    throw Error("--end-token is ", *given, ", outside the model's vocabulary; use 0 to ",
                options_.vocab_size - 1);
  }
  std::set<std::vector<std::int64_t>> recorded;
  for (const auto& folder : folders_of({std::make_shared<TokenDataset>(tokens)}))
    recorded.insert(folder.stop_tokens);
  if (recorded.size() == 1 && recorded.begin()->size() == 1) return recorded.begin()->front();
  throw Error("--document-boundaries: it is not known which token ends a document in '", path,
              "', since no local tokens.json has just that one as its stop_tokens; pass its id as "
              "--end-token, or make the tokens with launch/tokenize");
}

}  // namespace tandem::detail
