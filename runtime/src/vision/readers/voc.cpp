#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "vision/formats/annotations.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

constexpr std::int64_t kMostXmlBytes = 1 << 24;

fs::path voc_list(const fs::path& folder, const std::string& split) {
  return folder / "ImageSets" / "Main" / (split + ".txt");
}

std::vector<std::string> voc_splits(const fs::path& folder) {
  std::vector<std::string> found;
  for (const char* split : {"train", "val", "trainval", "test"}) {
    if (is_file(voc_list(folder, split))) found.emplace_back(split);
  }
  return found;
}

Catalog read_voc(const Request& request) {
  Catalog catalog{.format = "Pascal VOC",
                  .classes = voc_classes(),
                  .folder = request.folder / "JPEGImages",
                  .flag = "difficult"};
  for (const auto& id : read_lines(voc_list(request.folder, request.split))) {
    catalog.files.add(id + ".jpg");
    catalog.annotation_files.push_back(request.folder / "Annotations" / (id + ".xml"));
    catalog.annotations.push_back(
        parse_file(catalog.annotation_files.back(), kMostXmlBytes, parse_voc));
  }
  return catalog;
}

}  // namespace

Reader voc_reader() {
  std::vector<std::string> places = {"", "TrainVal/VOCdevkit/VOC2011"};
  for (int year = 2007; year <= 2012; ++year) {
    places.push_back("VOC" + std::to_string(year));
    places.push_back("VOCdevkit/" + places.back());
  }
  return {std::move(places), voc_splits, read_voc};
}

}  // namespace tandem::vision::detail
