#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ios>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/exif.h"
#include "vision/source.h"

namespace tandem::vision::detail {
namespace {

// A tracked loader asks the disk about each file at its start, which must not grow with the data.
std::vector<std::int64_t> spread_over(std::int64_t files) {
  constexpr std::int64_t kMostFiles = 10'000;
  const auto count = std::min(files, kMostFiles);
  std::vector<std::int64_t> indices(count);
  for (std::int64_t i = 1; i < count; ++i) indices[i] = i * (files - 1) / (count - 1);
  return indices;
}

class CatalogSource final : public Source {
 public:
  CatalogSource(Catalog catalog, const ImageOptions& options)
      : catalog_(std::move(catalog)), apply_exif_(options.apply_exif) {
    format = catalog_.format;
    classes = catalog_.classes;
    channels = options.as_rgb ? 3 : catalog_.layout.channels;
    fingerprint = tandem::detail::concat("images ", std::hex, catalog_.fingerprint());
    if (!catalog_.labels.empty()) fields.push_back({"label", {}, at::kLong});
    if (!catalog_.annotations.empty()) add_box_fields();
    if (!catalog_.landmarks.empty()) {
      fields.push_back({"landmarks", {std::ssize(catalog_.mirrored_landmarks), 2}});
    }
    for (const auto& column : catalog_.columns) {
      fields.push_back({column.name, column.shape, at::kLong});
    }
  }

  std::int64_t size() const override { return catalog_.size(); }
  std::string origin(std::int64_t index) const override { return catalog_.origin(index); }
  std::shared_ptr<const Order> order() const override { return nullptr; }
  std::vector<std::uint64_t> file_ids() const override { return catalog_.file_ids(); }

  std::vector<DataFile> data_files() const override {
    std::vector<DataFile> files;
    const auto& annotations = catalog_.annotation_files;
    for (const auto i : spread_over(std::ssize(annotations))) files.push_back({annotations[i]});
    for (const auto& array : catalog_.arrays) files.push_back({array.path});
    for (const auto i : spread_over(catalog_.files.size())) files.push_back({origin(i)});
    return files;
  }

  std::optional<std::int64_t> label(std::int64_t index) const override {
    if (catalog_.labels.empty()) return std::nullopt;
    return catalog_.labels[index];
  }

  std::unique_ptr<Image> open(std::int64_t index, std::vector<char>& buffer) const override {
    auto image = catalog_.open(index, buffer);
    if (catalog_.annotations.empty() && catalog_.landmarks.empty()) {
      return apply_exif_.value_or(false) ? turn_upright(std::move(image)) : std::move(image);
    }
    return with_file_name([&] { return origin(index); },
                          [&] { return as_annotated(std::move(image), index); });
  }

  void annotate(std::int64_t index, const Plan& plan, const Sample& sample) const override {
    if (!catalog_.labels.empty()) sample.values<std::int64_t>("label")[0] = catalog_.labels[index];
    if (!catalog_.annotations.empty()) write_boxes(catalog_.annotations[index].boxes, plan, sample);
    if (!catalog_.landmarks.empty()) write_landmarks(index, plan, sample);
    for (const auto& column : catalog_.columns) {
      const auto to = sample.values<std::int64_t>(column.name);
      std::copy_n(&column.values[index * to.size()], to.size(), to.begin());
    }
  }

 private:
  // Tools differ in whether they turn an image upright before it is annotated. The size that they
  // note tells, if turning changes it.
  std::unique_ptr<Image> as_annotated(std::unique_ptr<Image> image, std::int64_t index) const {
    const bool has_boxes = !catalog_.annotations.empty();
    const bool has_positions = !has_boxes || !catalog_.annotations[index].boxes.empty();
    const Extent noted = has_boxes ? catalog_.annotations[index].extent : Extent{};
    const bool is_noted = noted.width > 0 && noted.height > 0;
    const int orientation = exif_orientation(image->exif());
    const Extent upright = upright_extent(image->extent(), orientation);
    const bool size_tells = is_noted && upright != image->extent();
    if (has_positions && orientation != 1 && !size_tells && !apply_exif_) {
      throw Error("it has the EXIF orientation ", orientation,
                  ", and its annotation may be of the upright image or of the stored one; set "
                  "apply_exif to true if the tool showed it upright, and else to false");
    }
    if (apply_exif_.value_or(size_tells && noted == upright))
      image = turn_upright(std::move(image));
    const Extent extent = image->extent();
    if (has_positions && is_noted && extent != noted) {
      throw Error("it has ", extent.height, " x ", extent.width,
                  " pixels, but its boxes were drawn on ", noted.height, " x ", noted.width,
                  "; use the image that was annotated, or scale the boxes and correct the size");
    }
    return image;
  }

  void write_landmarks(std::int64_t index, const Plan& plan, const Sample& sample) const {
    const auto to = sample.values<float>("landmarks");
    const float* from = &catalog_.landmarks[index * to.size()];
    for (std::size_t i = 0; i < catalog_.mirrored_landmarks.size(); ++i) {
      const std::size_t source = plan.mirrors() ? catalog_.mirrored_landmarks[i] : i;
      std::copy_n(from + (2 * source), 2, &to[2 * i]);
      plan.map_point(to[2 * i], to[(2 * i) + 1]);
    }
  }

  void add_box_fields() {
    std::int64_t most = 1;
    for (const auto& each : catalog_.annotations) most = std::max(most, std::ssize(each.boxes));
    fields.push_back({"boxes", {most, 4}, at::kFloat, 0});
    fields.push_back({"labels", {most}, at::kLong, -1});
    fields.push_back({catalog_.flag, {most}, at::kBool, 0});
    if (!catalog_.category_ids.empty()) fields.push_back({"category_ids", {most}, at::kLong, -1});
  }

  void write_boxes(const std::vector<Box>& boxes, const Plan& plan, const Sample& sample) const {
    std::vector<Box> seen;
    for (const auto& box : boxes) {
      if (const auto corners = plan.map(box.corners)) {
        seen.push_back({*corners, box.label, box.is_flagged});
      }
    }
    for (const auto& field : fields) {
      if (field.padding) sample.set_length(field.name, std::ssize(seen));
    }
    auto to = sample.values<float>("boxes").begin();
    for (std::size_t i = 0; i < seen.size(); ++i) {
      const auto& [corners, label, is_flagged] = seen[i];
      for (const float side : {corners.left, corners.top, corners.right, corners.bottom})
        *to++ = side;
      sample.values<std::int64_t>("labels")[i] = label;
      sample.values<bool>(catalog_.flag)[i] = is_flagged;
      if (catalog_.category_ids.empty()) continue;
      sample.values<std::int64_t>("category_ids")[i] = catalog_.category_ids[label];
    }
  }

  Catalog catalog_;
  std::optional<bool> apply_exif_;
};

}  // namespace

std::shared_ptr<const Source> catalog_source(Catalog catalog, const ImageOptions& options) {
  return std::make_shared<CatalogSource>(std::move(catalog), options);
}

}  // namespace tandem::vision::detail
