#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/file.h"
#include "tandem/error.h"
#include "vision/formats/annotations.h"
#include "vision/formats/bytes.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

constexpr std::string_view kCocoPrefix = "instances_";
constexpr std::string_view kCocoSuffix = ".json";

fs::path coco_images(const fs::path& folder, const std::string& split) {
  return is_folder(folder / split) ? folder / split : folder / "images" / split;
}

std::vector<std::string> coco_splits(const fs::path& folder) {
  std::vector<std::string> found;
  if (!is_folder(folder / "annotations")) return found;
  for (const auto& name : list(folder / "annotations").files) {
    if (!name.starts_with(kCocoPrefix) || !name.ends_with(kCocoSuffix)) continue;
    auto split =
        name.substr(kCocoPrefix.size(), name.size() - kCocoPrefix.size() - kCocoSuffix.size());
    if (is_folder(coco_images(folder, split))) found.push_back(std::move(split));
  }
  return found;
}

Catalog read_coco_split(const Request& request) {
  return read_coco(coco_images(request.folder, request.split),
                   request.folder / "annotations" /
                       tandem::detail::concat(kCocoPrefix, request.split, kCocoSuffix));
}

}  // namespace

Catalog read_coco(const fs::path& images, const fs::path& annotations) {
  const auto size = tandem::detail::InputFile(annotations).size();
  auto coco =
      with_file_name([&] { return annotations.string(); },
                     [&] {
                       if (size > kMostArrayBytes) {
                         throw Error("it has ", size, " bytes; the limit is ", kMostArrayBytes);
                       }
                       std::ifstream json(annotations, std::ios::binary);
                       return parse_coco(json);
                     });
  Catalog catalog{.format = "COCO", .folder = images, .columns = {{"image_id"}}, .flag = "crowd"};
  catalog.annotation_files.push_back(annotations);
  for (auto& image : coco.images) {
    catalog.files.add(image.name);
    catalog.columns[0].values.push_back(image.id);
    catalog.annotations.push_back(std::move(image.annotation));
  }
  for (auto& category : coco.categories) {
    catalog.classes.push_back(std::move(category.name));
    catalog.category_ids.push_back(category.id);
  }
  return catalog;
}

Reader coco_reader() { return {{""}, coco_splits, read_coco_split}; }

}  // namespace tandem::vision::detail
