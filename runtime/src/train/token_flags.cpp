#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "io/text.h"
#include "tandem/train/token_data.h"

namespace tandem::train {
namespace {

void add_source_flags(FlagParser& parser, TokenFlags& flags) {
  add_data_flag(parser, flags);
  const auto weights = [&](const std::string& text) {
    for (const auto part : detail::split_text(text, ',')) {
      flags.data_weights.push_back(
          parse_number("--data-weights", std::string(detail::trimmed(part)), 1e-9, 1e9));
    }
  };
  parser.add_repeated("--data-weights", weights, "X,X",
                      "The share of the samples that each --data gives, as in 3,1 (default: by "
                      "their sizes)");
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
}

void add_row_flags(FlagParser& parser, TokenFlags& flags) {
  const auto seq_len = [&](const std::string& text) {
    flags.seq_len = parse_number("--seq-len", text, std::int64_t{1}, std::int64_t{1'000'000'000});
    flags.seq_len_given = true;
  };
  parser.add("--seq-len", seq_len, "N",
             detail::concat(
                 "Tokens in a sequence; longer conversations are cut (default: ", flags.seq_len,
                 flags.can_pack ? ", or the longest conversation's)" : ", which refuses them)"));
  if (!flags.can_pack) return;
  parser.toggle("--no-packing", flags.no_packing,
                "Give each conversation a padded row, in place of one row for a micro-batch");
  parser.toggle("--document-boundaries", flags.document_boundaries,
                "Let a document's tokens see no other document, and its positions start at 0");
  parser.count("--end-token", flags.end_token, 0,
               "The token that ends a document, for --document-boundaries (default: the one that "
               "launch/tokenize recorded)");
}

}  // namespace

std::vector<std::string> TokenFlags::paths() const {
  std::vector<std::string> all = {data};
  all.insert(all.end(), more_data.begin(), more_data.end());
  all.push_back(val_data);
  std::erase(all, std::string());
  return all;
}

void add_data_flag(FlagParser& parser, TokenFlags& flags, const std::string& shown_default) {
  const auto store = [&flags, is_first = std::make_shared<bool>(true)](const std::string& path) {
    if (path.empty()) throw Error("--data: the path is empty");
    if (std::exchange(*is_first, false)) {
      flags.data = path;
      flags.more_data.clear();
    } else {
      flags.more_data.push_back(path);
    }
  };
  parser.add_repeated(
      "--data", store, "TEXT",
      detail::concat("Text, tokens, or what launch/tokenize wrote: a file, folder, pattern or URL. "
                     "Repeat it to mix several",
                     shown_default.empty() ? "" : " (default: " + shown_default + ")"),
      flags.data);
}

void add_flags(FlagParser& parser, TokenFlags& flags) {
  parser.add_missing([&] {
    add_source_flags(parser, flags);
    add_row_flags(parser, flags);
  });
}

}  // namespace tandem::train
