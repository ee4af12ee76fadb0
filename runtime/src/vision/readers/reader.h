#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/file.h"
#include "io/text.h"
#include "vision/catalog.h"

namespace tandem::vision::detail {

namespace fs = std::filesystem;
using tandem::detail::lower_case;

struct Request {
  fs::path folder;
  /// One that the reader has listed.
  std::string split;
  /// Which of the set's labels; empty for the usual one.
  std::string label;
};

/// One way in which data sets lie on disk.
struct Reader {
  /// Where the files may be, below the folder that the user names.
  std::vector<std::string> places;
  /// The splits in a folder; none if it holds no such set.
  std::vector<std::string> (*splits)(const fs::path& folder);
  Catalog (*read)(const Request& request);
  bool has_other_labels = false;
};

Reader mnist_reader();
Reader cifar10_reader();
Reader cifar100_reader();
Reader svhn_reader();
Reader stl10_reader();
Reader places365_reader();
Reader celeba_reader();
Reader coco_reader();
Reader voc_reader();
/// Takes any folder that has folders, so it comes last.
Reader folder_reader();

/// For COCO's format with any names.
Catalog read_coco(const fs::path& images, const fs::path& annotations);

// What readers share. Errors name the file.

bool is_file(const fs::path& path);
bool is_folder(const fs::path& path);
struct Listing {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};
/// Sorted by name. Links are followed, and one that leads nowhere counts as a file.
Listing list(const fs::path& folder);

/// Calls `parse` with the file's bytes. `limit` is a whole number of MiB, in bytes.
template <typename Parse>
auto parse_file(const fs::path& path, std::int64_t limit, const Parse& parse) {
  auto bytes = tandem::detail::read_file(path, limit >> 20);
  return with_file_name([&] { return path.string(); }, [&] { return parse(std::move(bytes)); });
}
constexpr std::int64_t kMostTextBytes = std::int64_t{1} << 30;
/// The lines that are not blank, trimmed.
std::vector<std::string> read_lines(const fs::path& path);

/// A file of records, each of `header` bytes and an image.
ImageArray open_records(const fs::path& path, std::int64_t header, const PlaneLayout& layout);
/// Throws unless `label` is from 0 to `classes` - 1.
std::int32_t checked_label(std::int64_t label, std::size_t classes);
/// "0", "1" and so on.
std::vector<std::string> numbered_classes(std::int64_t count);

}  // namespace tandem::vision::detail
