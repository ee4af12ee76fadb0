#include "tandem/train/token_data.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "io/text.h"
#include "tandem/chat_dataset.h"
#include "tandem/log.h"
#include "tandem/token_dataset.h"

namespace tandem::train {
namespace {

using Samples = std::shared_ptr<const Dataset>;

struct TokenParts {
  Samples training;
  Samples validation;
  bool is_text = false;
};

class TokenOpener {
 public:
  TokenOpener(const World& world, const TokenFlags& flags, std::int64_t vocab_size,
              bool has_own_tokens)
      : warns_(world.rank() == 0),
        may_cut_(flags.seq_len_given),
        has_own_tokens_(has_own_tokens),
        options_{.seq_len = flags.seq_len, .vocab_size = vocab_size} {
    options_.storage.cache_bytes = flags.cache_size.value_or(options_.storage.cache_bytes);
    options_.storage.allow_missing_shards = flags.allow_missing_shards;
    if (flags.token_dtype == "u16") options_.raw_dtype = TokenDtype::kUInt16;
    if (flags.token_dtype == "u32") options_.raw_dtype = TokenDtype::kUInt32;
  }

  /// Validates on the data's own part for that, or else on `fraction` of it; with none, not at all.
  TokenParts open(const std::string& path, HeldOut held_out, std::optional<double> fraction) const {
    return ChatDataset::is_at(path) ? open_as<ChatDataset>(path, held_out, fraction)
                                    : open_as<TokenDataset>(path, held_out, fraction);
  }

 private:
  template <typename Set>
  TokenParts open_as(const std::string& path, HeldOut held_out,
                     std::optional<double> fraction) const {
    auto options = options_;
    options.held_out = held_out;
    const auto all = std::make_shared<const Set>(path, options);
    check(*all, path);
    TokenParts parts{all};
    if constexpr (std::is_same_v<Set, TokenDataset>) parts.is_text = all->is_text();
    if (!fraction) return parts;
    if (const auto own = all->validation()) {
      if (!parts.is_text) check(*own, path);
      parts.validation = std::make_shared<Set>(*own);
    } else if (*fraction > 0) {
      const auto [first, last] = all->split(*fraction);
      parts.training = std::make_shared<Set>(first);
      parts.validation = std::make_shared<Set>(last);
    }
    return parts;
  }

  void check(const ChatDataset& chats, const std::string& path) const {
    const auto [count, longest] = chats.overlong();
    if (count == 0) return;
    const auto problem = detail::concat(count, " of ", chats.size(), " conversations in '", path,
                                        "' are longer than --seq-len ", options_.seq_len);
    if (!may_cut_) {
      throw Error(problem, ", the default. Pass --seq-len ", longest,
                  " to keep them whole, or a smaller one to cut off their ends");
    }
    if (warns_)
      log::warning(detail::concat(problem, " and lose their ends; the longest needs ", longest));
  }

  void check(const TokenDataset& tokens, const std::string& /*path*/) const {
    if (!tokens.is_text()) return;
    if (has_own_tokens_) {
      throw Error(
          "the data is raw text, but this model's tokens are not bytes. Make tokens with "
          "launch/tokenize --model MODEL --out TOKENS FILE..., and pass --data TOKENS");
    }
    if (options_.vocab_size > 256 && warns_) {
      log::info(detail::concat("raw text is read as bytes, which are 256 of the model's ",
                               options_.vocab_size, " tokens; launch/tokenize makes real ones"));
    }
  }

  bool warns_;
  bool may_cut_;
  bool has_own_tokens_;
  TokenOptions options_;
};

std::vector<models::TokenFolder> folders_of(const std::vector<Samples>& sets) {
  std::vector<std::string> paths;
  for (const auto& set : sets) {
    if (!set) continue;
    for (const auto& file : set->data_files()) paths.push_back(file.path);
  }
  return models::token_folders(paths);
}

TokenParts open_parts(const TokenOpener& opener, const TokenFlags& flags, bool eval_only) {
  if (flags.data.empty()) throw Error("--data is missing; name text, tokens or conversations");
  const auto held_out = eval_only ? HeldOut::kIfNoOthers : HeldOut::kLeaveOut;
  if (flags.val_data.empty()) {
    TokenParts parts =
        opener.open(flags.data, held_out,
                    flags.val_fraction > 0 ? std::optional(flags.val_fraction) : std::nullopt);
    if (eval_only && !parts.validation) parts.validation = parts.training;
    return parts;
  }
  const bool is_same = flags.val_data == flags.data;
  if (is_same && eval_only) {
    TokenParts parts = opener.open(flags.val_data, HeldOut::kPrefer, std::nullopt);
    parts.validation = parts.training;
    return parts;
  }
  TokenParts parts = opener.open(flags.data, held_out, is_same ? std::optional(0.0) : std::nullopt);
  if (parts.validation) return parts;
  const TokenParts other = opener.open(flags.val_data, HeldOut::kPrefer, std::nullopt);
  parts.validation = other.training;
  const TokenParts& tokens = parts.is_text ? other : parts;
  if (parts.is_text != other.is_text && !folders_of({tokens.training}).empty()) {
    throw Error(parts.is_text ? "--data" : "--val-data",
                " is raw text, which is read as bytes, but ",
                parts.is_text ? "--val-data" : "--data",
                " has a tokenizer's tokens; run launch/tokenize with one --model for both");
  }
  return parts;
}

TokenData as_token_data(const TokenParts& parts) {
  return {{.training = parts.training, .validation = parts.validation, .loader = {.workers = 1}},
          parts.is_text};
}

void add_token_flags(FlagParser& parser, TokenFlags& flags) {
  parser.path("--data", flags.data,
              "Text, tokens, or what launch/tokenize wrote: a file, folder, pattern or URL");
  parser.choice("--token-dtype", flags.token_dtype, {"auto", "u16", "u32"},
                "Of tokens in files that have no header");
  parser.add(
      "--cache-size",
      [&](const std::string& text) { flags.cache_size = parse_size("--cache-size", text); }, "SIZE",
      "Of a host's cache for data from a URL", "8GiB");
  parser.toggle("--allow-missing-shards", flags.allow_missing_shards,
                "Take a numbered series of shards although it lacks some");
  parser.path("--val-data", flags.val_data,
              "Data to validate on; of a folder, the held-out files if it has any");
  parser.number("--val-fraction", flags.val_fraction, 0.0, 0.99,
                "Without --val-data or validation shards, the end of --data to validate on; 0 for "
                "no validation");
  const auto seq_len = [&](const std::string& text) {
    flags.seq_len = parse_number("--seq-len", text, std::int64_t{1}, std::int64_t{1'000'000'000});
    flags.seq_len_given = true;
  };
  parser.add("--seq-len", seq_len, "N",
             detail::concat("Tokens in a sequence; longer conversations are cut (default: ",
                            flags.seq_len, ", which refuses them)"));
}

// Every file in a folder of text is data, so the next job would read what this one writes.
void check_outputs_leave_text(const Flags& flags, const TokenFlags& tokens) {
  const auto check = [&](const char* flag, const std::string& path) {
    std::error_code absent;
    if (std::filesystem::equivalent(path, tokens.data, absent) ||
        std::filesystem::equivalent(path, tokens.val_data, absent)) {
      throw Error(flag, " '", path, "' is where the text is, so the next job would read its ",
                  "files as text; name a folder of its own, which may lie inside the text's");
    }
  };
  check("--out", flags.out);
  check("--export", flags.export_to);
}

}  // namespace

void add_flags(FlagParser& parser, TokenFlags& flags) {
  parser.add_missing([&] { add_token_flags(parser, flags); });
}

TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          std::int64_t vocab_size) {
  const auto parts =
      open_parts(TokenOpener(world, tokens, vocab_size, false), tokens, flags.eval_only);
  if (parts.is_text) check_outputs_leave_text(flags, tokens);
  models::check_alike(folders_of({parts.training, parts.validation}));
  return as_token_data(parts);
}

TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          models::ModelSource& model) {
  const TokenOpener opener(world, tokens, model.config.vocab_size, model.has_own_tokens());
  const auto parts = open_parts(opener, tokens, flags.eval_only);
  if (parts.is_text) check_outputs_leave_text(flags, tokens);
  const auto trained_on = folders_of({parts.training});
  const auto all = folders_of({parts.training, parts.validation});
  // A model without a tokenizer gets that of its training data.
  auto with_tokenizer = model;
  if (!model.files.contains("tokenizer.json")) with_tokenizer.use_tokens_of(trained_on);
  with_tokenizer.check_tokens(all);
  models::check_alike(all);

  if (parts.is_text) {
    model.use_byte_tokens();
  } else if (!flags.eval_only || !flags.out.empty() || !model.weights) {
    model.use_tokens_of(trained_on);  // but not for weights that are only evaluated
  }
  return as_token_data(parts);
}

}  // namespace tandem::train
