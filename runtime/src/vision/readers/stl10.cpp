#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/error.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

std::vector<std::string> stl10_splits(const fs::path& folder) {
  std::vector<std::string> found;
  for (const std::string split : {"train", "test", "unlabeled"}) {
    if (is_file(folder / (split + "_X.bin"))) found.push_back(split);
  }
  if (found.size() > 1 && found.front() == "train" && found.back() == "unlabeled") {
    found.emplace_back("train+unlabeled");
  }
  return found;
}

void add_stl10_part(Catalog& catalog, const fs::path& folder, const std::string& split) {
  catalog.arrays.push_back(open_records(folder / (split + "_X.bin"), 0, catalog.layout));
  const auto count = catalog.arrays.back().count;
  if (split == "unlabeled") {
    catalog.labels.resize(catalog.size(), -1);
    return;
  }
  parse_file(folder / (split + "_y.bin"), kMostTextBytes, [&](std::string_view labels) {
    if (std::ssize(labels) != count) {
      throw Error("it has ", labels.size(), " labels for ", count, " images");
    }
    for (const std::uint8_t label : labels) {
      catalog.labels.push_back(checked_label(label - 1, catalog.classes.size()));
    }
  });
}

Catalog read_stl10(const Request& request) {
  const auto names = request.folder / "class_names.txt";
  Catalog catalog{.format = "STL-10",
                  .classes = is_file(names) ? read_lines(names) : numbered_classes(10),
                  .layout = {{96, 96}, 3, true}};
  if (request.split == "train+unlabeled") {
    add_stl10_part(catalog, request.folder, "train");
    add_stl10_part(catalog, request.folder, "unlabeled");
  } else {
    add_stl10_part(catalog, request.folder, request.split);
  }
  return catalog;
}

}  // namespace

Reader stl10_reader() { return {{"", "stl10_binary"}, stl10_splits, read_stl10}; }

}  // namespace tandem::vision::detail
