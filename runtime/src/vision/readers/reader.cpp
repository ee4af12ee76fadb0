#include "vision/readers/reader.h"

#include <algorithm>
#include <memory>
#include <system_error>

#include "io/file.h"
#include "tandem/error.h"
#include "vision/formats/table.h"

namespace tandem::vision::detail {

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

Listing list(const fs::path& folder) {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code ignored;
    auto& names = entry->is_directory(ignored) ? listing.folders : listing.files;
    names.push_back(entry->path().filename());
  }
  if (error) throw Error("cannot list '", folder.string(), "': ", error.message());
  std::ranges::sort(listing.folders);
  std::ranges::sort(listing.files);
  return listing;
}

std::vector<std::string> read_lines(const fs::path& path) {
  return parse_file(path, kMostTextBytes, [](std::string_view text) {
    std::vector<std::string> lines;
    for_each_row(text, [&](Row row) { lines.emplace_back(row.front().begin(), row.back().end()); });
    return lines;
  });
}

ImageArray open_records(const fs::path& path, std::int64_t header, const PlaneLayout& layout) {
  auto file = std::make_shared<tandem::detail::InputFile>(path);
  const auto size = file->size();
  const auto stride = header + layout.bytes();
  if (size == 0 || size % stride != 0) {
    throw Error("cannot read '", path.string(), "': it is cut off, as its ", size,
                " bytes are not a whole number of images of ", stride);
  }
  return {path, std::move(file), {}, header, stride, size / stride};
}

std::int32_t checked_label(std::int64_t label, std::size_t classes) {
  if (label >= 0 && std::cmp_less(label, classes)) return static_cast<std::int32_t>(label);
  throw Error("it has the label ", label, ", but there are ", classes, " classes");
}

std::vector<std::string> numbered_classes(std::int64_t count) {
  std::vector<std::string> names(count);
  for (std::int64_t i = 0; i < count; ++i) names[i] = std::to_string(i);
  return names;
}

}  // namespace tandem::vision::detail
