#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/bytes.h"
#include "vision/formats/pickle.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

constexpr PlaneLayout kCifarLayout{{32, 32}, 3};

/// Where one kind of label is found, in the binary form and in the Python form.
struct CifarLabels {
  int bytes_per_record;
  int byte;
  std::string names_file;
  std::string meta_file;
  std::string names_key;
  std::string key;
};

void add_records(Catalog& catalog, const fs::path& path, const CifarLabels& labels) {
  const auto& array =
      catalog.arrays.emplace_back(open_records(path, labels.bytes_per_record, kCifarLayout));
  for (std::int64_t i = 0; i < array.count; ++i) {
    std::uint8_t label = 0;
    array.file->read((i * array.stride) + labels.byte, &label, 1);
    catalog.labels.push_back(
        with_file_name([&] { return path.string(); },
                       [&] { return checked_label(label, catalog.classes.size()); }));
  }
}

void add_pickle(Catalog& catalog, const fs::path& path, const CifarLabels& labels) {
  parse_file(path, kMostArrayBytes, [&](std::string_view bytes) {
    const Pickle pickle(bytes);
    auto images = pickle.byte_array("data");
    const auto numbers = pickle.integers(labels.key);
    const std::int64_t count = std::ssize(numbers);
    if (images.shape != std::vector{count, kCifarLayout.bytes()}) {
      throw Error("its data is not ", count, " x 3072 bytes, as its labels require");
    }
    for (const auto label : numbers) {
      catalog.labels.push_back(checked_label(label, catalog.classes.size()));
    }
    catalog.arrays.push_back(
        {path, nullptr, std::move(images.storage), 0, kCifarLayout.bytes(), count});
  });
}

Catalog read_batches(const char* format, const fs::path& folder,
                     const std::vector<std::string>& batches, const CifarLabels& labels) {
  Catalog catalog{.format = format, .layout = kCifarLayout};
  if (is_file(folder / (batches[0] + ".bin"))) {
    catalog.classes = read_lines(folder / labels.names_file);
    for (const auto& batch : batches) add_records(catalog, folder / (batch + ".bin"), labels);
  } else {
    catalog.classes = parse_file(folder / labels.meta_file, kMostTextBytes, [&](const auto& bytes) {
      return Pickle(bytes).strings(labels.names_key);
    });
    for (const auto& batch : batches) add_pickle(catalog, folder / batch, labels);
  }
  return catalog;
}

std::vector<std::string> cifar_splits(const fs::path& folder, const std::string& train,
                                      const std::string& test) {
  std::vector<std::string> found;
  if (is_file(folder / train) || is_file(folder / (train + ".bin"))) found.emplace_back("train");
  if (is_file(folder / test) || is_file(folder / (test + ".bin"))) found.emplace_back("test");
  return found;
}

std::vector<std::string> cifar10_splits(const fs::path& folder) {
  return cifar_splits(folder, "data_batch_1", "test_batch");
}

// Its batches' names alone could be anything's.
std::vector<std::string> cifar100_splits(const fs::path& folder) {
  if (!is_file(folder / "meta") && !is_file(folder / "fine_label_names.txt")) return {};
  return cifar_splits(folder, "train", "test");
}

Catalog read_cifar10(const Request& request) {
  std::vector<std::string> batches = {"test_batch"};
  if (request.split == "train") {
    batches = {"data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5"};
  }
  return read_batches("CIFAR-10", request.folder, batches,
                      {1, 0, "batches.meta.txt", "batches.meta", "label_names", "labels"});
}

Catalog read_cifar100(const Request& request) {
  const std::string kind = request.label.empty() ? "fine" : request.label;
  if (kind != "fine" && kind != "coarse") {
    throw Error("CIFAR-100 has no label ", excerpt(kind), "; use 'fine' or 'coarse'");
  }
  return read_batches("CIFAR-100", request.folder, {request.split},
                      {2, kind == "fine" ? 1 : 0, kind + "_label_names.txt", "meta",
                       kind + "_label_names", kind + "_labels"});
}

}  // namespace

Reader cifar10_reader() {
  return {{"", "cifar-10-batches-py", "cifar-10-batches-bin"}, cifar10_splits, read_cifar10};
}

Reader cifar100_reader() {
  return {{"", "cifar-100-python", "cifar-100-binary"}, cifar100_splits, read_cifar100, true};
}

}  // namespace tandem::vision::detail
