#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/storage/role.h"
#include "tandem/error.h"
#include "vision/readers/folder_files.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

using tandem::detail::Role;

constexpr std::array<std::string_view, 6> kOtherSplits = {"val", "valid", "validation",
                                                          "dev", "eval",  "test"};

bool is_other_split(std::string_view name) { return std::ranges::count(kOtherSplits, name) > 0; }

Role role_of(const std::string& name) {
  const auto lower = lower_case(name);
  if (lower == "testing" || lower == "holdout" || lower == "evaluation") return Role::kTest;
  return tandem::detail::role_in(name);
}

// A class may be called "train" too.
bool has_training_split(const fs::path& folder) {
  if (!is_folder(folder / "train")) return false;
  const auto train = list(folder / "train");
  const auto is_there = [&](std::string_view name) { return is_folder(folder / name); };
  if (std::ranges::any_of(kOtherSplits, is_there) || is_file(folder / "meta.bin")) return true;
  return !std::ranges::all_of(train.folders, is_hidden_or_system) &&
         std::ranges::none_of(train.files, has_image_ending) && visible_folders(folder).size() == 1;
}

std::vector<std::string> folder_splits(const fs::path& folder) {
  auto names = visible_folders(folder);
  if (has_training_split(folder) || std::ranges::all_of(names, is_other_split)) return names;
  // ImageNet, when only its validation set has been unpacked.
  if (is_file(folder / "meta.bin") && is_folder(folder / "val")) return {"val"};
  return {"train"};
}

/// In a folder that is not divided into splits, refuses a class that is one, or holds one.
class SplitGuard {
 public:
  SplitGuard(const fs::path& root, const std::vector<std::string>& classes) : root_(root) {
    const auto unnamed = std::ranges::count(classes, Role::kUnnamed, role_of);
    has_training_ = std::ranges::count(classes, Role::kTraining, role_of) > 0;
    are_many_named_ = 2 * unnamed <= std::ssize(classes);
  }

  void check(const std::string& name, const Tree& tree) const {
    if (looks_like_split(name, tree)) {
      throw Error("'", (root_ / name).string(),
                  "' looks like a split, but would be taken for a class; name ",
                  "the splits 'train', 'val' and 'test', or name one split's own folder");
    }
    for (const auto& [folder, files] : tree) {
      const auto below = fs::path(folder).lexically_relative(name);
      if (!is_other_split(lower_case(below.begin()->native()))) continue;
      throw Error("'", (root_ / name / *below.begin()).string(),
                  "' looks held out, but would be trained on with its class; put the class ",
                  "folders inside the splits 'train', 'val' and 'test', or rename it");
    }
  }

 private:
  // One name is weak evidence: there are classes such as "test tube" and "bullet train".
  bool looks_like_split(const std::string& name, const Tree& tree) const {
    const bool has_classes = tree.size() > 1 && !tree.contains(name);
    if (!is_held_out(role_of(name))) {
      return has_classes && are_many_named_ && role_of(name) == Role::kTraining &&
             lower_case(name).starts_with("train");
    }
    return has_classes ? has_training_ || are_many_named_ : has_training_ && are_many_named_;
  }

  fs::path root_;
  bool has_training_;
  bool are_many_named_;
};

// A preview or two beside the class folders is usual; more than a class has is not.
void refuse_loose_images(const Catalog& catalog, std::int64_t classes) {
  const auto loose = std::ranges::count_if(list(catalog.folder).files, has_image_ending);
  if (loose * classes <= catalog.size()) return;
  throw Error("'", catalog.folder.string(), "' has ", loose, " images outside its class folders, ",
              "which would be left out; move each into its class's folder, or elsewhere");
}

Catalog read_folder(const Request& request) {
  const bool has_train = has_training_split(request.folder);
  const bool is_whole = !has_train && request.split == "train";
  Catalog catalog{.format = "image folder",
                  .folder = is_whole ? request.folder : request.folder / request.split};
  const auto& root = catalog.folder;
  const auto present = visible_folders(root);
  if (present.empty()) {
    throw Error("'", root.string(), "' has no class folders; move each image into its class's");
  }
  // Numbered as in training, so that a class that one split lacks does not shift the others.
  catalog.classes = has_train ? visible_folders(request.folder / "train") : present;
  const SplitGuard guard(root, present);
  for (const auto& name : present) {
    const auto label = std::ranges::lower_bound(catalog.classes, name);
    if (label == catalog.classes.end() || *label != name) {
      throw Error("the class '", (root / name).string(), "' is missing from '",
                  (request.folder / "train").string(), "'; add it there or remove it");
    }
    const auto tree = images_below(root, name);
    if (is_whole) guard.check(name, tree);
    if (tree.empty()) {
      throw Error("'", (root / name).string(), "' is taken for a class, but has no images; ",
                  "remove it, or name the data set's own folder");
    }
    for (const auto& [folder, files] : tree) {
      for (const auto& file : files) {
        const auto path = fs::path(folder) / file;
        // Its first bytes choose the decoder, so a converted file may have kept its name.
        if (catalog.undecodable.empty() && has_undecoded_ending(file) &&
            !is_decoded(format_of_file(root / path))) {
          catalog.undecodable = root / path;
        }
        catalog.files.add(path.native());
      }
    }
    catalog.labels.resize(catalog.size(),
                          static_cast<std::int32_t>(label - catalog.classes.begin()));
  }
  refuse_loose_images(catalog, std::ssize(present));
  return catalog;
}

}  // namespace

Reader folder_reader() { return {{""}, folder_splits, read_folder}; }

}  // namespace tandem::vision::detail
