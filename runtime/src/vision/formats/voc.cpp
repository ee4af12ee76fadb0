#include <algorithm>
#include <cmath>
#include <cstdint>
#include <pugixml.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/annotations.h"
#include "vision/formats/bytes.h"
#include "vision/formats/table.h"

namespace tandem::vision::detail {

const std::vector<std::string>& voc_classes() {
  static const std::vector<std::string> names = {
      "aeroplane", "bicycle",     "bird",  "boat",        "bottle", "bus",      "car",
      "cat",       "chair",       "cow",   "diningtable", "dog",    "horse",    "motorbike",
      "person",    "pottedplant", "sheep", "sofa",        "train",  "tvmonitor"};
  return names;
}

Annotation parse_voc(std::string_view xml) {
  pugi::xml_document document;
  const auto result =
      document.load_buffer(xml.data(), xml.size(), pugi::parse_default | pugi::parse_trim_pcdata);
  if (!result)
    throw Error("it is not valid XML at byte ", result.offset, ": ", result.description());
  const auto annotation = document.child("annotation");
  if (!annotation) throw Error("it has no element 'annotation'");

  std::vector<Box> boxes;
  // Direct children only: a person's parts have names and boxes of their own.
  for (const auto object : annotation.children("object")) {
    const std::string_view name = object.child_value("name");
    const auto label = std::ranges::find(voc_classes(), name);
    if (label == voc_classes().end()) throw Error(excerpt(name), " is none of VOC's 20 classes");
    const auto corner = [&](const char* tag) {
      const auto value = parse_number<float>(object.child("bndbox").child_value(tag));
      if (!std::isfinite(value)) throw Error(tag, " is ", value);
      return value;
    };
    boxes.push_back({{corner("xmin"), corner("ymin"), corner("xmax"), corner("ymax")},
                     static_cast<std::int32_t>(label - voc_classes().begin()),
                     object.child("difficult").text().as_bool()});
  }
  const auto side = [&](const char* tag) {
    return annotation.child("size").child(tag).text().as_int();
  };
  return {std::move(boxes), {side("width"), side("height")}};
}

}  // namespace tandem::vision::detail
