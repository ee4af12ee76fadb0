#include "vision/readers/detect.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <utility>

#include "data/storage/role.h"
#include "io/text.h"
#include "tandem/error.h"
#include "tandem/log.h"
#include "vision/formats/bytes.h"
#include "vision/readers/folder_files.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

using tandem::detail::is_tar;
using tandem::detail::quoted_list;

struct FoundSet {
  Reader reader;
  fs::path folder;
  std::vector<std::string> splits;
};

void probe_folder(const fs::path& root, const Reader& reader, std::vector<FoundSet>& found) {
  for (const auto& place : reader.places) {
    const auto folder = place.empty() ? root : root / place;
    auto splits = reader.splits(folder);
    if (!splits.empty()) found.push_back({reader, folder, std::move(splits)});
  }
}

std::vector<FoundSet> known_sets(const fs::path& root) {
  std::vector<FoundSet> found;
  for (const auto make : {mnist_reader, cifar10_reader, cifar100_reader, svhn_reader, stl10_reader,
                          places365_reader, celeba_reader, coco_reader, voc_reader}) {
    probe_folder(root, make(), found);
  }
  return found;
}

// Archives that lie beside folders are mostly what those were unpacked from.
bool has_only_shards(const fs::path& folder) {
  if (!is_folder(folder)) return false;
  const auto listing = list(folder);
  return std::ranges::any_of(listing.files, is_tar) &&
         std::ranges::all_of(listing.folders, is_hidden_or_system);
}

// With a training split of another kind, an archive in "val" is yet to be unpacked.
bool has_only_held_out_shards(const fs::path& root) {
  const auto names = visible_folders(root);
  return !names.empty() && std::ranges::all_of(names, [&](const std::string& name) {
    return is_held_out(tandem::detail::role_in(name)) && has_only_shards(root / name);
  });
}

FoundSet detect(const fs::path& root) {
  if (!is_folder(root)) throw Error("there is no folder '", root.string(), "'");
  auto found = known_sets(root);
  if (found.empty()) probe_folder(root, folder_reader(), found);
  if (found.empty()) {
    throw Error("'", root.string(),
                "' holds neither a known data set nor a folder for each class; ",
                "unpack the data set's archive there");
  }
  if (found.size() == 1) return found[0];
  // A set that lies in the folder itself, as SVHN does, cannot be named any more exactly.
  if (std::ranges::count(found, root, &FoundSet::folder) != 1) {
    std::vector<std::string> folders(found.size());
    std::ranges::transform(found, folders.begin(), &FoundSet::folder);
    throw Error("'", root.string(), "' holds several data sets; name one of ",
                quoted_list(folders));
  }
  log::warning("[ImageDataset] reading the data set in '" + root.string() +
               "' itself; for one below it, name that one's folder");
  return *std::ranges::find(found, root, &FoundSet::folder);
}

// "train" may stand for "train2017" or "train-standard", but never for "trainval".
bool is_short_for(std::string_view wanted, std::string_view name) {
  if (wanted.empty() || !name.starts_with(wanted)) return false;
  const auto rest = name.substr(wanted.size());
  return rest.starts_with('-') || rest.find_first_not_of("0123456789") == std::string_view::npos ||
         (wanted == "val" && (name == "valid" || name == "validation"));
}

std::string choose_split(const FoundSet& found, const std::string& wanted) {
  if (std::ranges::find(found.splits, wanted) != found.splits.end()) return wanted;
  std::vector<std::string> matches;
  std::ranges::copy_if(found.splits, std::back_inserter(matches),
                       [&](const auto& name) { return is_short_for(wanted, name); });
  if (matches.size() == 1) return matches[0];
  throw Error("'", found.folder.string(), "' has no split ", excerpt(wanted), "; use one of ",
              quoted_list(found.splits));
}

}  // namespace

bool are_shards(const fs::path& path) {
  if (is_folder(path)) {
    return known_sets(path).empty() && (has_only_shards(path) || has_only_shards(path / "train") ||
                                        has_only_held_out_shards(path));
  }
  const auto& text = path.native();
  return is_file(path) || is_tar(text) || text.find("://") != std::string::npos ||
         text.find_first_of("{*?[") != std::string::npos;
}

std::vector<std::string> find_splits(const fs::path& root) { return detect(root).splits; }

Catalog read_catalog(const fs::path& root, const std::string& split, const std::string& label) {
  const auto found = detect(root);
  if (!label.empty() && !found.reader.has_other_labels) {
    throw Error("label is ", excerpt(label), ", but '", root.string(),
                "' has one kind of label only; leave it empty");
  }
  return found.reader.read({found.folder, choose_split(found, split), label});
}

}  // namespace tandem::vision::detail
