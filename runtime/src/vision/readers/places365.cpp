#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/table.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

constexpr const char* kCategories = "categories_places365.txt";

fs::path places365_list(const fs::path& folder, std::string split) {
  std::ranges::replace(split, '-', '_');
  return folder / ("places365_" + split + ".txt");
}

// Large images come first, as they do in torchvision, which also renames the training folders.
fs::path places365_images(const fs::path& folder, const std::string& split) {
  std::vector<std::string> names = {split + "_large", split + "_256"};
  if (split.starts_with("train-")) {
    const auto variant = split.substr(6);
    names = {"data_large_" + variant, "data_256_" + variant, "data_large", "data_256"};
  }
  for (const auto& name : names) {
    if (is_folder(folder / name)) return folder / name;
  }
  return {};
}

std::vector<std::string> places365_splits(const fs::path& folder) {
  std::vector<std::string> found;
  if (!is_file(folder / kCategories)) return found;
  for (const char* split : {"train-standard", "train-challenge", "val", "test"}) {
    if (is_file(places365_list(folder, split)) && !places365_images(folder, split).empty()) {
      found.emplace_back(split);
    }
  }
  return found;
}

Catalog read_places365(const Request& request) {
  Catalog catalog{.format = "Places365", .folder = places365_images(request.folder, request.split)};
  parse_file(request.folder / kCategories, kMostTextBytes, [&](std::string_view text) {
    for_each_row(text, [&](Row row) {
      if (row.size() != 2 || parse_number<std::size_t>(row[1]) != catalog.classes.size()) {
        throw Error("it is not a name and the number ", catalog.classes.size());
      }
      catalog.classes.emplace_back(row[0]);
    });
  });
  parse_file(
      places365_list(request.folder, request.split), kMostTextBytes, [&](std::string_view text) {
        for_each_row(text, [&](Row row) {
          const bool has_label = row.size() > 1;
          if (!has_label && request.split != "test") throw Error("it has no label");
          catalog.files.add(row[0].substr(std::min(row[0].find_first_not_of('/'), row[0].size())));
          catalog.labels.push_back(
              has_label ? checked_label(parse_number<std::int64_t>(row[1]), catalog.classes.size())
                        : -1);
        });
      });
  return catalog;
}

}  // namespace

Reader places365_reader() { return {{""}, places365_splits, read_places365}; }

}  // namespace tandem::vision::detail
