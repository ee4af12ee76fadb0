#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/annotations.h"
#include "vision/formats/bytes.h"

namespace tandem::vision::detail {
namespace {

constexpr int kDeepestJson = 64;

struct Instance {
  std::int64_t image;
  std::int64_t category;
  Box box;
};

/// Depth 1 is the file's object, 2 a list in it, 3 an entry of that, and 4 an entry's bbox.
class CocoHandler final : public nlohmann::json::json_sax_t {
 public:
  bool start_object(std::size_t /*size*/) override {
    if (depth_ == 2) entry_ = {};
    return enter();
  }
  bool end_object() override {
    if (depth_-- == 3) finish_entry();
    return true;
  }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool key(std::string& name) override {
    if (depth_ == 1) list_ = name;
    if (depth_ == 3) key_ = name;
    return true;
  }

  bool number_integer(std::int64_t value) override {
    if (depth_ != 3) return coordinate(static_cast<double>(value));
    if (key_ == "id") entry_.id = value;
    if (key_ == "image_id") entry_.image = value;
    if (key_ == "category_id") entry_.category = value;
    if (key_ == "iscrowd") entry_.is_crowd = value != 0;
    const auto side = static_cast<int>(std::clamp<std::int64_t>(value, 0, kMostPixels));
    if (key_ == "width") entry_.extent.width = side;
    if (key_ == "height") entry_.extent.height = side;
    return true;
  }
  bool number_unsigned(std::uint64_t value) override {
    return value > std::numeric_limits<std::int64_t>::max()
               ? coordinate(static_cast<double>(value))
               : number_integer(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override {
    const bool is_whole = std::abs(value) < 0x1p53 && value == std::trunc(value);
    return is_whole ? number_integer(static_cast<std::int64_t>(value)) : coordinate(value);
  }
  bool boolean(bool value) override {
    if (depth_ == 3 && key_ == "iscrowd") entry_.is_crowd = value;
    return true;
  }
  bool string(std::string& text) override {
    if (depth_ == 3 && key_ == (list_ == "images" ? "file_name" : "name")) entry_.name = text;
    return true;
  }
  bool null() override { return true; }
  bool binary(binary_t& /*bytes*/) override { return true; }
  bool parse_error(std::size_t position, const std::string& token,
                   const nlohmann::json::exception& /*error*/) override {
    throw Error("it is not valid JSON at byte ", position, ", near ", excerpt(token));
  }

  Coco coco;
  std::vector<Instance> annotations;

 private:
  struct Entry {
    std::optional<std::int64_t> id;
    std::optional<std::int64_t> image;
    std::optional<std::int64_t> category;
    std::optional<std::string> name;
    std::vector<double> bbox;
    Extent extent;
    bool is_crowd = false;
  };

  bool enter() {
    if (++depth_ > kDeepestJson) throw Error("it is nested more than ", kDeepestJson, " deep");
    return true;
  }
  bool coordinate(double value) {
    if (depth_ == 4 && key_ == "bbox" && entry_.bbox.size() <= 4) {
      entry_.bbox.push_back(std::clamp(value, -1e9, 1e9));
    }
    return true;
  }

  void finish_entry() {
    if (list_ == "annotations") {
      const auto& bbox = entry_.bbox;
      if (!entry_.image || !entry_.category || bbox.size() != 4) {
        throw Error("annotation ", annotations.size(),
                    " lacks an integer image_id or category_id, ",
                    "or a bbox of four numbers; use a file of instances");
      }
      const Corners corners{static_cast<float>(bbox[0]), static_cast<float>(bbox[1]),
                            static_cast<float>(bbox[0] + bbox[2]),
                            static_cast<float>(bbox[1] + bbox[3])};
      annotations.push_back({*entry_.image, *entry_.category, {corners, 0, entry_.is_crowd}});
    } else if (list_ == "images" || list_ == "categories") {
      auto& entries = list_ == "images" ? coco.images : coco.categories;
      if (!entry_.id || !entry_.name) {
        throw Error("entry ", entries.size(), " of '", list_, "' lacks an integer id or a name");
      }
      entries.push_back({*entry_.id, std::move(*entry_.name), {.extent = entry_.extent}});
    }
  }

  int depth_ = 0;
  std::string list_;
  std::string key_;
  Entry entry_;
};

void sort_by_id(std::vector<Coco::Entry>& entries, const char* list) {
  std::ranges::sort(entries, {}, &Coco::Entry::id);
  const auto twice = std::ranges::adjacent_find(entries, {}, &Coco::Entry::id);
  if (twice != entries.end()) throw Error("two ", list, " have the id ", twice->id);
}

Coco::Entry* find_by_id(std::vector<Coco::Entry>& entries, std::int64_t id) {
  const auto found = std::ranges::lower_bound(entries, id, {}, &Coco::Entry::id);
  return found != entries.end() && found->id == id ? &*found : nullptr;
}

}  // namespace

Coco parse_coco(std::istream& json) {
  CocoHandler handler;
  nlohmann::json::sax_parse(json, &handler);
  Coco coco = std::move(handler.coco);
  sort_by_id(coco.images, "images");
  sort_by_id(coco.categories, "categories");
  for (auto& [image_id, category_id, box] : handler.annotations) {
    auto* image = find_by_id(coco.images, image_id);
    if (image == nullptr) continue;  // people make a subset by shortening the list of images
    const auto* category = find_by_id(coco.categories, category_id);
    if (category == nullptr) {
      throw Error("image ", image_id, " has a box of category ", category_id,
                  ", which is not listed");
    }
    box.label = static_cast<std::int32_t>(category - coco.categories.data());
    image->annotation.boxes.push_back(box);
  }
  return coco;
}

}  // namespace tandem::vision::detail
