#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/arrays.h"
#include "vision/formats/bytes.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

std::vector<std::string> svhn_splits(const fs::path& folder) {
  std::vector<std::string> found;
  for (const std::string split : {"train", "test", "extra"}) {
    if (is_file(folder / (split + "_32x32.mat"))) found.push_back(split);
  }
  return found;
}

Catalog read_svhn(const Request& request) {
  const auto path = request.folder / (request.split + "_32x32.mat");
  return parse_file(path, kMostArrayBytes, [&](std::string_view bytes) {
    auto [images, labels] = parse_mat(bytes);
    Catalog catalog{
        .format = "SVHN", .classes = numbered_classes(10), .layout = {{32, 32}, 3, true}};
    for (const double label : labels) {
      if (label != std::trunc(label) || label < 0 || label > 10) {
        throw Error("it has the label ", label, ", which is not a digit");
      }
      // The digit 0 is stored as 10.
      catalog.labels.push_back(static_cast<std::int32_t>(label) % 10);
    }
    catalog.arrays.push_back({path, nullptr, std::move(images.storage), images.offset,
                              catalog.layout.bytes(), images.shape[3]});
    return catalog;
  });
}

}  // namespace

Reader svhn_reader() { return {{""}, svhn_splits, read_svhn}; }

}  // namespace tandem::vision::detail
