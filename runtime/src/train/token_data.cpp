#include "tandem/train/token_data.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/mixture.h"
#include "train/console.h"
#include "train/model_context.h"
#include "train/token_opener.h"

namespace tandem::train {
namespace {

void check_token_flags(const TokenFlags& flags) {
  if (flags.data.empty()) throw Error("--data is missing; name text, tokens or conversations");
  if (const auto weights = flags.data_weights.size();
      weights > 0 && weights != 1 + flags.more_data.size()) {
    throw Error("--data-weights has ", weights, " weight(s) for ", 1 + flags.more_data.size(),
                " --data; give one for each, in their order");
  }
  if (flags.document_boundaries && (flags.no_packing || !flags.can_pack))
    throw Error("--document-boundaries needs packing; leave out --no-packing");
  if (flags.end_token && !flags.document_boundaries)
    throw Error("--end-token does nothing without --document-boundaries; pass both or neither");
}

// Without weights, a path that is given twice is meant once, as with other flags.
std::vector<std::string> source_paths(const TokenFlags& flags) {
  std::vector<std::string> paths = {flags.data};
  for (const auto& path : flags.more_data) {
    if (!flags.data_weights.empty() || std::ranges::count(paths, path) == 0) paths.push_back(path);
  }
  return paths;
}

// One --data, with its own part to validate on if it is to have one.
detail::TokenParts open_source(const detail::TokenOpener& opener, const TokenFlags& flags,
                               const std::string& path, bool eval_only) {
  const auto held_out = eval_only ? HeldOut::kIfNoOthers : HeldOut::kLeaveOut;
  if (flags.val_data.empty()) {
    auto parts = opener.open(
        path, held_out, flags.val_fraction > 0 ? std::optional(flags.val_fraction) : std::nullopt);
    if (eval_only && !parts.validation) parts.validation = parts.training;
    return parts;
  }
  const bool is_same = flags.val_data == path;
  if (is_same && eval_only) {
    auto parts = opener.open(path, HeldOut::kPrefer, std::nullopt);
    parts.validation = parts.training;
    return parts;
  }
  return opener.open(path, held_out, is_same ? std::optional(0.0) : std::nullopt);
}

std::shared_ptr<const Dataset> mixture_of(std::vector<std::shared_ptr<const Dataset>> sets,
                                          const std::vector<double>& weights = {}) {
  std::erase(sets, nullptr);
  if (sets.size() > 1) return std::make_shared<Mixture>(sets, weights);
  return sets.empty() ? nullptr : sets.front();
}

detail::TokenParts open_sources(detail::TokenOpener& opener, const TokenFlags& flags,
                                bool eval_only) {
  const auto paths = source_paths(flags);
  std::vector<detail::TokenParts> sources(paths.size());
  // Conversations come first, since they may set the length of the documents' windows.
  for (const bool chats : {true, false}) {
    for (std::size_t i = 0; i < paths.size(); ++i) {
      if (sources[i].training || (chats && !ChatDataset::is_at(paths[i]))) continue;
      sources[i] = open_source(opener, flags, paths[i], eval_only);
      opener.grow_to(sources[i].longest);
    }
  }
  std::vector<std::shared_ptr<const Dataset>> training;
  std::vector<std::shared_ptr<const Dataset>> validation;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (sources[i].is_text != sources[0].is_text) {
      throw Error("--data '", paths[sources[i].is_text ? i : 0],
                  "' is raw text, which is read as bytes, but '", paths[sources[i].is_text ? 0 : i],
                  "' has tokens; run launch/tokenize with one --model for both");
    }
    training.push_back(sources[i].training);
    validation.push_back(sources[i].validation);
  }
  return {mixture_of(training, flags.data_weights), mixture_of(validation), sources[0].is_text};
}

void add_validation_data(const detail::TokenOpener& opener, const TokenFlags& flags,
                         detail::TokenParts& parts) {
  const auto other = opener.open(flags.val_data, HeldOut::kPrefer, std::nullopt);
  parts.validation = other.training;
  const auto& tokens = parts.is_text ? other : parts;
  if (parts.is_text != other.is_text && !detail::folders_of({tokens.training}).empty()) {
    throw Error(parts.is_text ? "--data" : "--val-data",
                " is raw text, which is read as bytes, but ",
                parts.is_text ? "--val-data" : "--data",
                " has a tokenizer's tokens; run launch/tokenize with one --model for both");
  }
}

// Every file in a folder of text is data, so the next job would read what this one writes.
void check_outputs_leave_text(const Flags& flags, const TokenFlags& tokens) {
  const auto check = [&](const char* flag, const std::string& path) {
    for (const auto& text : tokens.paths()) {
      if (std::error_code absent; !std::filesystem::equivalent(path, text, absent)) continue;
      throw Error(flag, " '", path, "' is where the text is, so the next job would read its ",
                  "files as text; name a folder of its own, which may lie inside the text's");
    }
  };
  check("--out", flags.out);
  check("--export", flags.export_to);
  check("--export-adapter", flags.export_adapter);
}

TokenData open_all(const World& world, const Flags& flags, const TokenFlags& tokens,
                   const detail::TokenDemands& demands) {
  check_token_flags(tokens);
  detail::TokenOpener opener(world, tokens, demands);
  auto parts = open_sources(opener, tokens, flags.eval_only);
  if (!parts.validation && !tokens.val_data.empty()) add_validation_data(opener, tokens, parts);
  if (parts.is_text) check_outputs_leave_text(flags, tokens);
  return {{.training = parts.training,
           .validation = parts.validation,
           .loader = {.workers = 1, .pack = tokens.can_pack && !tokens.no_packing}},
          parts.is_text,
          opener.seq_len()};
}

// Conversations may all be shorter than --seq-len, so the data's own limit counts.
void announce_longer_context(const Dataset& training, std::optional<std::int64_t> context) {
  const auto length = training.fields().front().shape.front();
  if (!context || length <= *context) return;
  detail::write_to_stdout(detail::concat("sequences of up to ", length,
                                         " tokens exceed the model's max_position_embeddings, ",
                                         *context,
                                         "; to extend its context, set rope_scaling or rope_theta, "
                                         "and max_position_embeddings, in config.json\n"));
}

}  // namespace

TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          std::int64_t vocab_size) {
  auto data = open_all(world, flags, tokens, {.vocab_size = vocab_size});
  models::check_alike(detail::folders_of({data.training, data.validation}));
  return data;
}

TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          models::ModelSource& model) {
  const auto context = detail::context_length(model.files.at("config.json"));
  auto data = open_all(world, flags, tokens,
                       {.vocab_size = model.config.vocab_size,
                        .has_own_tokens = model.has_own_tokens(),
                        .context = context});
  const auto trained_on = detail::folders_of({data.training});
  const auto all = detail::folders_of({data.training, data.validation});
  // A model without a tokenizer gets that of its training data.
  auto with_tokenizer = model;
  if (!model.files.contains("tokenizer.json")) with_tokenizer.use_tokens_of(trained_on);
  with_tokenizer.check_tokens(all);
  models::check_alike(all);
  if (model.weights && !flags.eval_only && world.rank() == 0)
    announce_longer_context(*data.training, context);

  if (data.is_text) {
    model.use_byte_tokens();
  } else if (!flags.eval_only || !flags.out.empty() || !model.weights) {
    model.use_tokens_of(trained_on);  // but not for weights that are only evaluated
  }
  return data;
}

}  // namespace tandem::train
