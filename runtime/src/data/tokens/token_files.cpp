#include "data/tokens/token_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <string_view>
#include <utility>

#include "data/storage/address.h"
#include "data/storage/gzip.h"
#include "data/storage/local.h"
#include "data/storage/parallel.h"
#include "data/storage/selection.h"
#include "data/storage/series.h"
#include "data/tokens/shard_total.h"
#include "data/tokens/token_names.h"
#include "io/environment.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;
using TokenKind = TokenFormat::Kind;

constexpr std::int64_t kMostInflated = std::int64_t{1} << 35;

// Gzipped files, and those on a server without ranges, are read from one temporary file.
class Unpacker {
 public:
  explicit Unpacker(Storage& storage) : storage_(storage) {}

  std::shared_ptr<const Blob> unpack(std::shared_ptr<const Blob> blob) {
    if (!blob) return blob;
    const bool gzipped = is_gzip(blob->some(0, 3));
    if (!gzipped && blob->has_ranges()) return blob;
    if (blob->is_remote()) blob = storage_.cache().open({blob, 0, blob->size()});

    const std::scoped_lock lock(mutex_);
    std::string name = (temporary_folder() / "tandem-XXXXXX").string();
    const auto fail = [&] {
      throw Error("cannot unpack '", blob->name(), "' to '", name, "': ", last_error(),
                  "; set TMPDIR to a folder with room");
    };
    if (!file_) {
      Descriptor file(mkostemp(name.data(), O_CLOEXEC));
      if (!file) fail();
      unlink(name.c_str());
      file_ = std::make_shared<Descriptor>(std::move(file));
    }
    const auto start = size_;
    const auto append = [&](std::string_view part) {
      if (!file_->write(size_, part)) fail();
      size_ += std::ssize(part);
    };
    if (gzipped) {
      inflate_gzip(*blob, kMostInflated - start, append);
    } else {
      blob->stream(0, blob->size(), append);
    }
    return part_of(file_, start, size_ - start, blob->name());
  }

 private:
  Storage& storage_;
  std::mutex mutex_;
  std::shared_ptr<const Descriptor> file_;
  std::int64_t size_ = 0;
};

// Leaves out what lies beside token shards: descriptions, indexes, and the text they came from.
std::vector<Found> candidates(Storage& storage, std::vector<Found> found) {
  std::set<std::string> addresses;
  for (const auto& file : found) addresses.insert(file.address);
  const bool has_tokens = std::ranges::any_of(found, has_token_suffix);
  std::erase_if(found, [&](const Found& file) {
    const std::string_view address = file.address;
    const auto is_beside = [&](std::string_view suffix, const char* other) {
      return address.ends_with(suffix) &&
             addresses.contains(concat(address.substr(0, address.size() - suffix.size()), other));
    };
    if (is_beside(".idx", ".bin")) return true;
    if (!file.in_folder && !file.by_wildcard) return false;
    const auto name = fs::path(file.name).filename();
    if (name == "meta.pkl" || name == "tokens.json" || is_beside(".gz", "")) return true;
    return has_tokens && !has_token_suffix(file);
  });
  drop_descriptions(found);

  // Megatron's users name a pair by its index or by its prefix.
  for (auto& file : found) {
    if (file.in_folder || file.by_wildcard || has_token_suffix(file) ||
        file.address.find('?') != std::string::npos) {
      continue;
    }
    const bool is_index = file.address.ends_with(".idx");
    const auto data = file.address.substr(0, file.address.size() - (is_index ? 4 : 0)) + ".bin";
    if ((is_index || !storage.open_if_there(file.address)) && storage.open_if_there(data))
      file = {.address = data, .name = file.name + ".bin"};
  }
  return found;
}

TokenFile open_file(Storage& storage, Unpacker& unpacker, const Found& found, bool dtype_given) {
  const auto& address = found.address;
  const auto stored = scheme_of(address).empty() ? map_local(address) : storage.open(address);
  auto blob = unpacker.unpack(stored);
  std::shared_ptr<const Blob> index;
  if (address.ends_with(".bin"))
    index = unpacker.unpack(storage.open_if_there(address.substr(0, address.size() - 3) + "idx"));
  const auto is_control = [](unsigned char c) { return c < '\t'; };
  const bool expects_tokens =
      has_token_suffix(found) || (dtype_given && !has_text_suffix(found) &&
                                  std::ranges::any_of(blob->some(0, 1024), is_control));
  const auto format = detect_format(*blob, index.get(), expects_tokens);
  if (format.kind == TokenKind::kRaw && has_text_suffix(found)) {
    throw Error("'", blob->name(),
                "' has zero bytes, so it is UTF-16, damaged or not text; save it ",
                "as UTF-8, or give it the suffix .bin if it holds raw tokens");
  }
  if (!format.lookalike.empty() && !dtype_given) {
    throw Error("'", blob->name(), "' looks like ", format.lookalike, ", not like raw tokens; if ",
                "it does hold tokens, give their dtype (raw_dtype, or --token-dtype)",
                format.lookalike == "text" ? ". Text needs another suffix, and no zero bytes" : "");
  }
  if (format.kind == TokenKind::kRaw && found.in_folder && !expects_tokens) {
    throw Error("'", blob->name(), "' is not text. In a folder, raw tokens need the suffix .bin, ",
                "or their dtype given");
  }
  return {std::move(blob), format, stored->data_file()};
}

// One width for all raw files, since some are too short or too plain to show theirs.
void choose_raw_width(std::vector<TokenFile>& files, TokenDtype dtype) {
  int width = dtype == TokenDtype::kUInt32 ? 4 : 2;
  const TokenFile* example = nullptr;
  for (const auto& file : files) {
    if (file.format.kind != TokenKind::kRaw || file.format.width == 0) continue;
    const auto& name = file.blob->name();
    if (dtype != TokenDtype::kAuto) {
      if (file.format.width == width) continue;
      log::warning(concat("[TokenDataset] '", name, "' looks like ", 8 * file.format.width,
                          "-bit tokens, but is read as ", 8 * width, "-bit ones, as asked"));
      break;
    }
    if (file.format.width == 8)
      throw Error("'", name, "' looks like raw 64-bit tokens; save them with numpy.save");
    if (example != nullptr && file.format.width != width) {
      throw Error("'", example->blob->name(), "' looks like ", 8 * width, "-bit tokens and '", name,
                  "' like ", 8 * file.format.width, "-bit ones; give the dtype if they are alike");
    }
    example = &file;
    width = file.format.width;
  }
  for (auto& file : files) {
    if (file.format.kind != TokenKind::kRaw) continue;
    file.format.width = width;
    if (file.blob->size() % width == 0) continue;
    throw Error("'", file.blob->name(), "' is not text, and has an odd size of ", file.blob->size(),
                " bytes: it is cut off, or does not hold ", 8 * width, "-bit tokens");
  }
}

bool holds_text(const TokenFile& file) { return file.format.kind == TokenKind::kText; }

// Among tokens, text is what they were made from.
void drop_text(std::vector<Found>& found, std::vector<TokenFile>& files, const std::string& path) {
  std::vector<Found> kept;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (!holds_text(files[i])) {
      kept.push_back(std::move(found[i]));
    } else if (!found[i].in_folder && !found[i].by_wildcard && files[i].count() > 0) {
      throw Error("'", files[i].blob->name(), "' is text, but other files of '",
                  without_secrets(path), "' hold tokens; use one kind");
    }
  }
  found = std::move(kept);
  std::erase_if(files, holds_text);
}

// `all` is what the pattern gave, and `found` those of them that are `files`.
void check_none_missing(Storage& storage, const std::vector<Found>& all,
                        const std::vector<Found>& found, const std::vector<TokenFile>& files) {
  constexpr std::string_view kSuffixes[] = {".bin", ".npy"};
  check_none_unfinished(storage, found, all, kSuffixes);
  std::vector<Found> shards;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (!holds_text(files[i]) || has_corpus_suffix(found[i])) shards.push_back(found[i]);
  }
  check_series(storage, shards);
  const auto folder_of = [](std::string_view address) {
    return address.substr(0, address.rfind('/') + 1);
  };
  std::map<std::string_view, std::int64_t> totals;
  for (const auto& file : all) {
    if (file.in_folder && fs::path(file.name).filename() == "tokens.json")
      totals[folder_of(file.address)] = 0;
  }
  // A shard counts for the nearest description, since people move one into "val" to validate on it.
  for (std::size_t i = 0; i < files.size(); ++i) {
    auto folder = folder_of(found[i].address);
    while (!folder.empty() && !totals.contains(folder))
      folder = folder_of(folder.substr(0, folder.size() - 1));
    if (!folder.empty()) totals[folder] += files[i].count();
  }
  for (const auto& [folder, tokens] : totals)
    check_shard_total(storage, concat(folder, "tokens.json"), tokens);
}

}  // namespace

TokenFiles find_token_files(Storage& storage, const std::string& path,
                            const TokenOptions& options) {
  const auto all = storage.find(path);
  auto found = candidates(storage, all);
  std::vector<TokenFile> files(found.size());
  Unpacker unpacker(storage);
  in_parallel(found.size(), storage.options().connections, [&](std::size_t i) {
    files[i] = open_file(storage, unpacker, found[i], options.raw_dtype != TokenDtype::kAuto);
  });
  choose_raw_width(files, options.raw_dtype);

  const bool is_text = std::ranges::all_of(files, holds_text);
  if (!is_text) drop_text(found, files, path);
  check_none_missing(storage, all, found, files);
  const auto crlf = std::ranges::find_if(files, [](auto& file) { return file.format.has_crlf; });
  if (crlf != files.end()) {
    log::warning(
        concat("[TokenDataset] '", crlf->blob->name(), "' has CRLF line ends, and each CR ",
               "is a token; convert it, as with dos2unix, unless the model should learn them"));
  }
  const auto selection =
      select_files(found, roles_of(found, is_text), options.held_out, path, "TokenDataset");
  TokenFiles sorted;
  for (const auto i : selection.taken) sorted.training.push_back(std::move(files[i]));
  for (const auto i : selection.validation) sorted.validation.push_back(std::move(files[i]));
  return sorted;
}

}  // namespace tandem::detail
