#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/bytes.h"
#include "vision/formats/table.h"
#include "vision/readers/reader.h"

namespace tandem::vision::detail {
namespace {

constexpr const char* kPartition = "list_eval_partition.txt";
constexpr std::size_t kAttributes = 40;
constexpr std::int64_t kLargestNumber = 1 << 20;

// torchvision keeps all lists beside the images, and the authors have folders for them.
fs::path celeba_list(const fs::path& folder, const char* name) {
  for (const char* place : {"Anno", "Eval"}) {
    if (is_file(folder / place / name)) return folder / place / name;
  }
  return folder / name;
}

std::vector<std::string> celeba_splits(const fs::path& folder) {
  if (!is_file(celeba_list(folder, kPartition))) return {};
  return {"train", "valid", "test", "all"};
}

struct CelebaTable {
  std::vector<std::string> header;
  /// For the chosen images, in their order.
  std::vector<std::int64_t> values;
  /// Over all images.
  std::int64_t largest = 0;
};

/// Joins a list of a file name and `width` numbers a line to the chosen images.
CelebaTable read_table(const fs::path& path, const Names& files, int header_lines,
                       std::size_t width) {
  return parse_file(path, kMostTextBytes, [&](std::string_view text) {
    std::unordered_map<std::string_view, std::int64_t> missing;
    for (std::int64_t i = 0; i < files.size(); ++i) missing.emplace(files[i], i);
    CelebaTable table{.values = std::vector<std::int64_t>(files.size() * width)};
    for_each_row(text, [&](Row row) {
      if (header_lines > 0) {
        if (--header_lines == 0) table.header.assign(row.begin(), row.end());
        return;
      }
      if (row.size() != width + 1) throw Error("it is not a file name and ", width, " numbers");
      const auto chosen = missing.extract(row[0]);
      for (std::size_t i = 0; i < width; ++i) {
        const auto value = parse_number<std::int64_t>(row[i + 1]);
        table.largest = std::max(table.largest, value);
        if (chosen) table.values[(chosen.mapped() * width) + i] = value;
      }
    });
    if (!missing.empty()) throw Error("it has no line for ", excerpt(missing.begin()->first));
    if (table.largest > kLargestNumber) {
      throw Error("it has the number ", table.largest, "; the limit is ", kLargestNumber);
    }
    return table;
  });
}

Names read_partition(const Request& request) {
  const auto all = celeba_splits(request.folder);
  const auto wanted = std::ranges::find(all, request.split) - all.begin();
  const auto path = celeba_list(request.folder, kPartition);
  return parse_file(path, kMostTextBytes, [&](std::string_view text) {
    Names files;
    std::unordered_map<std::string_view, int> parts;
    for_each_row(text, [&](Row row) {
      if (row.size() != 2) throw Error("it is not a file name and a number");
      const int part = parse_number<int>(row[1]);
      if (!parts.emplace(row[0], part).second) throw Error(excerpt(row[0]), " is listed twice");
      if (request.split == "all" || part == wanted) files.add(row[0]);
    });
    return files;
  });
}

void label_by_attribute(Catalog& catalog, const CelebaTable& attributes, const std::string& name) {
  const std::size_t column = std::ranges::find(attributes.header, name) - attributes.header.begin();
  if (column >= std::min(kAttributes, attributes.header.size())) {
    throw Error("CelebA has no label ", excerpt(name), "; use one of identity, ",
                tandem::detail::join(attributes.header, ", "));
  }
  catalog.classes = {"not " + name, name};
  for (std::size_t i = column; i < attributes.values.size(); i += kAttributes) {
    catalog.labels.push_back(static_cast<std::int32_t>(attributes.values[i]));
  }
}

Catalog read_celeba(const Request& request) {
  const auto& folder = request.folder;
  Catalog catalog{
      .format = "CelebA",
      .folder = (is_folder(folder / "Img") ? folder / "Img" : folder) / "img_align_celeba",
      .files = read_partition(request)};
  const auto table = [&](const char* name, int header_lines, std::size_t width) {
    catalog.annotation_files.push_back(celeba_list(folder, name));
    return read_table(catalog.annotation_files.back(), catalog.files, header_lines, width);
  };
  auto attributes = table("list_attr_celeba.txt", 2, kAttributes);
  for (auto& value : attributes.values) value = value > 0 ? 1 : 0;
  if (request.label.empty() || request.label == "identity") {
    const auto identities = table("identity_CelebA.txt", 0, 1);
    catalog.classes = numbered_classes(identities.largest + 1);
    with_file_name([&] { return celeba_list(folder, "identity_CelebA.txt").string(); },
                   [&] {
                     for (const auto identity : identities.values) {
                       catalog.labels.push_back(checked_label(identity, catalog.classes.size()));
                     }
                   });
  } else {
    label_by_attribute(catalog, attributes, request.label);
  }
  catalog.columns.push_back({"attributes", {kAttributes}, std::move(attributes.values)});
  catalog.columns.push_back({"original_box", {4}, table("list_bbox_celeba.txt", 2, 4).values});
  for (const auto value : table("list_landmarks_align_celeba.txt", 2, 10).values) {
    catalog.landmarks.push_back(static_cast<float>(value));
  }
  // The left and the right eye, the nose, and the left and the right corner of the mouth.
  catalog.mirrored_landmarks = {1, 0, 2, 4, 3};
  return catalog;
}

}  // namespace

Reader celeba_reader() { return {{"", "celeba"}, celeba_splits, read_celeba, true}; }

}  // namespace tandem::vision::detail
