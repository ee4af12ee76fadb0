#include "data.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "tandem/chat_dataset.h"
#include "tandem/log.h"
#include "tandem/token_dataset.h"
#include "training/text.h"

namespace llama {
namespace {

using tandem::HeldOut;
using training::concat;
using Samples = std::shared_ptr<const tandem::Dataset>;

struct Parts {
  Samples training;
  Samples validation;
  bool is_text = false;
};

class Opener {
 public:
  Opener(const tandem::World& world, const Flags& flags, const ModelSource& source)
      : speaks_(world.rank() == 0),
        may_cut_(flags.seq_len_given),
        source_(source),
        options_{.seq_len = flags.seq_len, .vocab_size = source.config.vocab_size} {
    options_.storage.cache_bytes = flags.cache_size.value_or(options_.storage.cache_bytes);
    options_.storage.allow_missing_shards = flags.allow_missing_shards;
    if (flags.token_dtype == "u16") options_.raw_dtype = tandem::TokenDtype::kUInt16;
    if (flags.token_dtype == "u32") options_.raw_dtype = tandem::TokenDtype::kUInt32;
  }

  /// Validates on the data's own part for that, or else on `fraction` of it; with none, not at all.
  Parts open(const std::string& path, HeldOut held_out, std::optional<double> fraction) const {
    return tandem::ChatDataset::is_at(path)
               ? open_as<tandem::ChatDataset>(path, held_out, fraction)
               : open_as<tandem::TokenDataset>(path, held_out, fraction);
  }

 private:
  template <typename Set>
  Parts open_as(const std::string& path, HeldOut held_out, std::optional<double> fraction) const {
    auto options = options_;
    options.held_out = held_out;
    const auto all = std::make_shared<const Set>(path, options);
    check(*all, path);
    Parts parts{all};
    if constexpr (std::is_same_v<Set, tandem::TokenDataset>) parts.is_text = all->is_text();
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

  void check(const tandem::ChatDataset& chats, const std::string& path) const {
    const auto [count, longest] = chats.overlong();
    if (count == 0) return;
    const auto problem = concat(count, " of ", chats.size(), " conversations in '", path,
                                "' are longer than --seq-len ", options_.seq_len);
    if (!may_cut_) {
      throw tandem::Error(problem, ", the default. Pass --seq-len ", longest,
                          " to keep them whole, or a smaller one to cut off their ends");
    }
    if (speaks_)
      tandem::log::warning(concat(problem, " and lose their ends; the longest needs ", longest));
  }

  void check(const tandem::TokenDataset& tokens, const std::string& /*path*/) const {
    if (!tokens.is_text()) return;
    if (source_.has_own_tokens()) {
      throw tandem::Error(
          "the data is raw text, but this model's tokens are not bytes. Make tokens with "
          "launch/tokenize --model MODEL --out TOKENS FILE..., and pass --data TOKENS");
    }
    if (options_.vocab_size > 256 && speaks_) {
      tandem::log::info(concat("raw text is read as bytes, which are 256 of the model's ",
                               options_.vocab_size, " tokens; launch/tokenize makes real ones"));
    }
  }

  bool speaks_;
  bool may_cut_;
  const ModelSource& source_;
  tandem::TokenOptions options_;
};

std::vector<TokenFolder> folders_of(const std::vector<Samples>& sets) {
  std::vector<std::string> paths;
  for (const auto& set : sets) {
    if (!set) continue;
    for (const auto& file : set->data_files()) paths.push_back(file.path);
  }
  return token_folders(paths);
}

Parts open_parts(const Opener& opener, const Flags& flags) {
  const auto held_out = flags.eval_only ? HeldOut::kIfNoOthers : HeldOut::kLeaveOut;
  if (flags.val_data.empty()) {
    Parts parts =
        opener.open(flags.data, held_out,
                    flags.val_fraction > 0 ? std::optional(flags.val_fraction) : std::nullopt);
    if (flags.eval_only && !parts.validation) parts.validation = parts.training;
    return parts;
  }
  const bool is_same = flags.val_data == flags.data;
  if (is_same && flags.eval_only) {
    Parts parts = opener.open(flags.val_data, HeldOut::kPrefer, std::nullopt);
    parts.validation = parts.training;
    return parts;
  }
  Parts parts = opener.open(flags.data, held_out, is_same ? std::optional(0.0) : std::nullopt);
  if (parts.validation) return parts;
  const Parts other = opener.open(flags.val_data, HeldOut::kPrefer, std::nullopt);
  parts.validation = other.training;
  const Parts& tokens = parts.is_text ? other : parts;
  if (parts.is_text != other.is_text && !folders_of({tokens.training}).empty()) {
    throw tandem::Error(parts.is_text ? "--data" : "--val-data",
                        " is raw text, which is read as bytes, but ",
                        parts.is_text ? "--val-data" : "--data",
                        " has a tokenizer's tokens; run launch/tokenize with one --model for both");
  }
  return parts;
}

/// Returns the token folders of the training data.
std::vector<TokenFolder> check_tokenizers(const Parts& parts, ModelSource source) {
  auto training = folders_of({parts.training});
  const auto all = folders_of({parts.training, parts.validation});
  // A model without a tokenizer gets that of its training data.
  if (!source.files.contains("tokenizer.json")) source.use_tokens_of(training);
  source.check_tokens(all);
  check_alike(all);
  return training;
}

}  // namespace

Data open_data(tandem::World& world, const Flags& flags, const ModelSource& source) {
  const Parts parts = open_parts(Opener(world, flags, source), flags);
  const auto folders = check_tokenizers(parts, source);

  const std::int64_t ranks = world.size();
  const std::int64_t batch = flags.global_batch.value_or((24 + ranks - 1) / ranks * ranks);
  tandem::LoaderOptions options{.global_batch = batch,
                                .micro_batch = flags.micro_batch,
                                .shuffle = !flags.no_shuffle,
                                .seed = static_cast<std::uint64_t>(flags.seed),
                                .workers = 1,
                                .steps = flags.steps,
                                .last_batch = tandem::LastBatch::kWrap,
                                .uneven_shares = flags.resumes()};
  Data data{{world, parts.training, options}, std::nullopt, parts.is_text, folders};
  if (parts.validation) {
    options.shuffle = false;
    options.last_batch = tandem::LastBatch::kFill;
    options.steps = std::min(flags.eval_batches, (parts.validation->size() + batch - 1) / batch);
    data.validation.emplace(world, parts.validation, options);
  }
  return data;
}

}  // namespace llama
