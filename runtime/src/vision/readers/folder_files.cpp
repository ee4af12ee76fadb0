#include "vision/readers/folder_files.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <set>
#include <system_error>
#include <utility>

#include "io/output_folder.h"
#include "tandem/error.h"
#include "vision/image.h"

namespace tandem::vision::detail {
namespace {

constexpr std::array<std::string_view, 6> kDecoded = {".jpg",  ".jpeg", ".jpe",
                                                      ".jfif", ".png",  ".webp"};
// torchvision takes these too. Skipping them would silently train on less.
constexpr std::array<std::string_view, 5> kNotDecoded = {".ppm", ".bmp", ".pgm", ".tif", ".tiff"};
// Of macOS, Python, Linux, Windows, and Synology's and QNAP's file servers.
constexpr std::array<std::string_view, 11> kSystemFolders = {
    "__macosx",     "__pycache__",       "lost+found",
    "$recycle.bin", "recycler",          "system volume information",
    "@eadir",       "#recycle",          "#snapshot",
    "@recycle",     "@recently-snapshot"};

bool has_ending(std::string_view name, const auto& endings) {
  const auto lower = lower_case(name);
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return lower.ends_with(ending); });
}

std::string_view stem(std::string_view name) { return name.substr(0, name.rfind('.')); }

// A file that is named after an image, such as 1.txt, 1.heic or 1.jpg.bak beside 1.jpg, is its
// caption or its original, and is not opened.
void refuse_other_images(const fs::path& folder, const std::vector<std::string>& images,
                         const std::vector<std::string>& others) {
  if (others.empty()) return;
  std::set<std::string_view> stems;
  for (const auto& name : images) stems.insert(stem(name));
  for (const auto& name : others) {
    const auto next = std::ranges::upper_bound(images, name);
    if (name.starts_with('.') || stems.contains(stem(name)) ||
        (next != images.begin() && name.starts_with(*std::prev(next)))) {
      continue;
    }
    const auto format = format_of_file(folder / name);
    if (format.empty()) continue;
    throw Error("'", (folder / name).string(), "' would be left out, though it is an image (",
                format, "); ",
                is_decoded(format) ? "end its name in .jpg, .png or .webp"
                                   : "convert it to JPEG, PNG or WebP",
                ", or remove it");
  }
}

void drop_other_folders(const fs::path& parent, std::vector<std::string>& names) {
  std::erase_if(names, [&](const std::string& name) {
    return is_hidden_or_system(name) || tandem::detail::is_output_folder(parent / name);
  });
}

void walk(const fs::path& root, const std::string& folder, Tree& tree) {
  auto [folders, files] = list(root / folder);
  std::vector<std::string> images;
  std::vector<std::string> others;
  for (auto& name : files) (has_image_ending(name) ? images : others).push_back(std::move(name));
  refuse_other_images(root / folder, images, others);
  if (!images.empty()) tree[folder] = std::move(images);
  drop_other_folders(root / folder, folders);
  for (const auto& name : folders) {
    const auto below = fs::path(folder) / name;
    std::error_code ignored;
    for (auto above = below; !above.empty();) {
      above = above.parent_path();
      if (fs::equivalent(root / above, root / below, ignored)) {
        throw Error("'", (root / below).string(), "' links to a folder that holds it; remove it");
      }
    }
    walk(root, below, tree);
  }
}

}  // namespace

bool is_hidden_or_system(std::string_view name) {
  return name.starts_with('.') || std::ranges::count(kSystemFolders, lower_case(name)) > 0;
}

std::vector<std::string> visible_folders(const fs::path& root) {
  auto names = list(root).folders;
  drop_other_folders(root, names);
  return names;
}

// macOS puts a file of metadata, "._" and the name, beside each that it copies.
bool has_image_ending(std::string_view name) {
  return !name.starts_with("._") && (has_ending(name, kDecoded) || has_undecoded_ending(name));
}

bool has_undecoded_ending(std::string_view name) { return has_ending(name, kNotDecoded); }

std::string_view format_of_file(const fs::path& path) {
  if (!is_file(path)) return {};  // opening a pipe would block
  std::array<char, kSignatureBytes> head{};
  std::ifstream file(path, std::ios::binary);
  file.read(head.data(), head.size());
  return image_format({head.data(), static_cast<std::size_t>(file.gcount())});
}

Tree images_below(const fs::path& root, const std::string& folder) {
  Tree tree;
  walk(root, folder, tree);
  return tree;
}

}  // namespace tandem::vision::detail
