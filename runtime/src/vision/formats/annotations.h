#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <string_view>
#include <vector>

#include "vision/image.h"
#include "vision/plan.h"

namespace tandem::vision::detail {

struct Box {
  Corners corners;
  std::int32_t label = 0;
  /// COCO's `iscrowd`, or VOC's `difficult`.
  bool is_flagged = false;
};

/// What a set says of one image.
struct Annotation {
  std::vector<Box> boxes;
  /// The size of the image that they were drawn on; 0 where the set does not say.
  Extent extent;
};

/// COCO's annotations. Images and categories are in the order of their ids, and a box's label is
/// its category's place in that order.
struct Coco {
  struct Entry {
    std::int64_t id;
    std::string name;
    Annotation annotation;
  };
  std::vector<Entry> images;
  std::vector<Entry> categories;
};

/// Streams the JSON, and keeps only the above.
Coco parse_coco(std::istream& json);

const std::vector<std::string>& voc_classes();
/// The objects in one image's XML.
Annotation parse_voc(std::string_view xml);

}  // namespace tandem::vision::detail
