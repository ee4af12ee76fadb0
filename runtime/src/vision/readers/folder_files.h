#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "vision/readers/reader.h"

// Which of the things in a tree of folders are images.

namespace tandem::vision::detail {

/// Whether a folder of this name is hidden, or one that a system or tool keeps for itself.
bool is_hidden_or_system(std::string_view name);
/// The folders in `root` that are neither.
std::vector<std::string> visible_folders(const fs::path& root);

bool has_image_ending(std::string_view name);
/// Whether the name is that of a format which torchvision reads, and Tandem does not.
bool has_undecoded_ending(std::string_view name);
/// What `image_format` says of the file's first bytes.
std::string_view format_of_file(const fs::path& path);

/// Image names by folder, both in torchvision's order.
using Tree = std::map<std::string, std::vector<std::string>>;
/// The images in `root / folder` and below, by their folder's path from `root`. Throws if an image
/// would be left out for its name.
Tree images_below(const fs::path& root, const std::string& folder);

}  // namespace tandem::vision::detail
