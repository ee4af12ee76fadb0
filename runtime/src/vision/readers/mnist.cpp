#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/arrays.h"
#include "vision/formats/bytes.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

// Copies differ in one dash, and in whether they are unpacked.
fs::path mnist_file(const fs::path& folder, const std::string& split, const std::string& what) {
  const std::string stem = (split == "test" ? "t10k-" : "train-") + what;
  const std::string type = what == "images" ? "idx3-ubyte" : "idx1-ubyte";
  for (const auto& ending : {"-" + type, "." + type, "-" + type + ".gz"}) {
    if (is_file(folder / (stem + ending))) return folder / (stem + ending);
  }
  return folder / (stem + "-" + type);
}

std::vector<std::string> mnist_splits(const fs::path& folder) {
  std::vector<std::string> found;
  for (const char* split : {"train", "test"}) {
    if (is_file(mnist_file(folder, split, "images"))) found.emplace_back(split);
  }
  return found;
}

// The two sets have the same file names, but start with other labels.
bool is_fashion(const Request& request, std::string_view labels) {
  using namespace std::string_view_literals;
  return request.folder.parent_path().filename() == "FashionMNIST" ||
         labels.starts_with("\x09\0\0\3\0\2\7\2"sv) || labels.starts_with("\x09\2\1\1\6\1\4\6"sv);
}

Catalog read_mnist(const Request& request) {
  const auto path = mnist_file(request.folder, request.split, "images");
  auto images = parse_file(path, kMostArrayBytes, [](std::string bytes) {
    auto array = parse_idx(std::move(bytes));
    if (array.shape.size() != 3) throw Error("it holds no images, which have three dimensions");
    check_extent(array.shape[2], array.shape[1]);
    return array;
  });
  const auto count = images.shape[0];
  Catalog catalog{.format = "MNIST"};
  catalog.layout = {{static_cast<int>(images.shape[2]), static_cast<int>(images.shape[1])}, 1};
  catalog.arrays.push_back(
      {path, nullptr, std::move(images.storage), images.offset, catalog.layout.bytes(), count});

  const auto labels_path = mnist_file(request.folder, request.split, "labels");
  const auto labels = parse_file(labels_path, kMostArrayBytes, [&](std::string bytes) {
    auto array = parse_idx(std::move(bytes));
    if (array.shape != std::vector{count}) {
      throw Error("it has ", array.size, " labels for ", count, " images");
    }
    return array;
  });
  for (const std::uint8_t label : labels.values()) catalog.labels.push_back(label);
  catalog.classes = numbered_classes(std::max(10, std::ranges::max(catalog.labels) + 1));
  if (catalog.classes.size() == 10 && is_fashion(request, labels.values())) {
    catalog.format = "Fashion-MNIST";
    catalog.classes = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                       "Sandal",      "Shirt",   "Sneaker",  "Bag",   "Ankle boot"};
  }
  return catalog;
}

}  // namespace

Reader mnist_reader() {
  return {{"", "raw", "MNIST/raw", "FashionMNIST/raw"}, mnist_splits, read_mnist};
}

}  // namespace tandem::vision::detail
