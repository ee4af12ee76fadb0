#include "checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <iomanip>
#include <iterator>
#include <numeric>
#include <optional>

#include "checkpoint/folder_lock.h"
#include "checkpoint/manifest.h"
#include "io/output_file.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;
using Item = CheckpointFolder::Item;

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kDraftPrefix = ".tandem-draft-";

std::string name_of(std::int64_t step, std::int64_t revision) {
  return concat(kStepPrefix, std::setfill('0'), std::setw(8), step,
                revision > 1 ? concat(".", revision) : "");
}

// Only the exact names that we give count, so that a user's copy is never pruned.
std::optional<Item> item_at(const fs::path& path) {
  const std::string name = path.filename();
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  Item item{0, 1, path};
  const char* end = name.data() + name.size();
  const char* rest = std::from_chars(name.data() + kStepPrefix.size(), end, item.step).ptr;
  if (rest != end) std::from_chars(rest + 1, end, item.revision);
  return name == name_of(item.step, item.revision) ? std::optional(item) : std::nullopt;
}

std::vector<fs::path> paths_in(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> paths(fs::directory_iterator(folder, error), {});
  if (error) throw Error("cannot read '", folder.string(), "': ", error.message());
  return paths;
}

/// Where a write to `path` would go, even through a link to what is not there yet.
fs::path destination_of(const fs::path& path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  fs::path place;
  auto rest = fs::absolute(path);
  for (int links = 0; !rest.empty();) {
    const auto name = *rest.begin();
    rest = std::accumulate(std::next(rest.begin()), rest.end(), fs::path(), std::divides());
    if (name == "..") {
      place = place.parent_path();
    } else if (fs::is_symlink(place / name, ignored) && ++links <= kMostLinks) {
      rest = fs::read_symlink(place / name) / rest;
    } else if (name != "." && !name.empty()) {
      place /= name;
    }
  }
  return place;
}

}  // namespace

std::vector<Item> CheckpointFolder::list() const {
  std::vector<Item> items;
  for (const auto& path : paths_in(path_)) {
    if (auto item = item_at(path)) items.push_back(std::move(*item));
  }
  std::ranges::sort(items, std::greater(),
                    [](const Item& item) { return std::pair(item.step, item.revision); });
  return items;
}

fs::path CheckpointFolder::draft(const std::string& tag) const {
  return path_ / concat(kDraftPrefix, tag);
}

void CheckpointFolder::commit(const fs::path& draft, std::int64_t step) const {
  const auto items = list();
  const auto earlier = std::ranges::find(items, step, &Item::step);
  sync_folder(draft);
  rename_durably(draft, path_ / name_of(step, earlier == items.end() ? 1 : earlier->revision + 1));
}

void CheckpointFolder::sweep() const try {
  for (const auto& path : paths_in(path_)) {
    if (path.filename().string().starts_with(kDraftPrefix)) remove_tree(path);
  }
} catch (const std::exception& error) {
  log::warning(concat("[Checkpoints] old files stay on the disk: ", error.what()));
}

void CheckpointFolder::remove(const std::vector<fs::path>& checkpoints) const {
  for (const auto& path : checkpoints) rename_durably(path, draft(path.filename()));
  sweep();
}

fs::path CheckpointFolder::set_aside(const fs::path& checkpoint, const std::string& reason) {
  const auto name = concat(checkpoint.string(), ".", reason);
  fs::path aside = name;
  for (int i = 2; fs::exists(aside); ++i) aside = concat(name, "-", i);
  rename_durably(checkpoint, aside);
  return aside;
}

std::vector<fs::path> find_checkpoints(const fs::path& path) {
  std::error_code ignored;
  if (fs::exists(path / Manifest::kName, ignored) ||
      fs::exists(path / Manifest::part_name(0), ignored)) {
    return {path};
  }
  const auto inner = path / "checkpoints";
  std::vector<fs::path> paths;
  for (auto& item : CheckpointFolder(fs::is_directory(inner, ignored) ? inner : path).list())
    paths.push_back(std::move(item.path));
  if (paths.empty()) throw Error("'", path.string(), "' is not a checkpoint, and holds none");
  return paths;
}

void check_outside_checkpoints(const fs::path& output) {
  std::error_code ignored;
  for (auto path = destination_of(output); path.has_relative_path(); path = path.parent_path()) {
    const bool is_checkpoint = fs::exists(path / Manifest::part_name(0), ignored);
    const bool is_reserved = item_at(path) || path.filename().string().starts_with(kDraftPrefix) ||
                             path.filename() == FolderLock::kName;
    if (is_checkpoint || (is_reserved && FolderLock::was_taken(path.parent_path()))) {
      throw Error("cannot write '", output.string(), "': '", path.string(),
                  "' belongs to a run's checkpoints; name another place");
    }
  }
}

}  // namespace tandem::detail
