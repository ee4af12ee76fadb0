// Feeds bytes to a parser that the first byte chooses. A parser may refuse them, but nothing else.
// This is libFuzzer's entry point, and mutate.cpp drives it too.
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/error.h"
#include "vision/exif.h"
#include "vision/formats/annotations.h"
#include "vision/formats/arrays.h"
#include "vision/formats/pickle.h"
#include "vision/formats/table.h"
#include "vision/image.h"
#include "vision/plan.h"
#include "vision/render.h"

namespace tandem::vision::detail {
namespace {

void decode(std::string_view bytes) {
  const auto image = turn_upright(open_image(bytes));
  const auto extent = image->extent();
  if (extent.width * extent.height > 1 << 18) return;  // valid, but slow
  static const std::vector<Transform> choices[] = {
      {RandomResizedCrop{9}, RandomFlip{}, RandomCrop{9, 12}, Cutout{5}},
      {RandomFlip{}, CenterCrop{{7, 40}}, Resize{{20, 3}}, Resize{9}, CenterCrop{9}}};
  std::vector<float> planes(3 * 9 * 9);
  render(*image, Plan(choices[bytes.size() % 2], extent, bytes.size()), 3, planes.data());
}

void parse(char kind, std::string_view bytes) {
  switch (kind) {
    case 'd': decode(bytes); break;
    case 'i': parse_idx(std::string(bytes)); break;
    case 'm': parse_mat(bytes); break;
    case 'v': parse_voc(bytes); break;
    case 't': for_each_row(bytes, [](Row row) { parse_number<int>(row.back()); }); break;
    case 'c': {
      std::istringstream json{std::string(bytes)};
      parse_coco(json);
      break;
    }
    default: {
      const Pickle pickle(bytes);
      pickle.byte_array("data");
      pickle.integers("labels");
      pickle.strings("names");
    }
  }
}

}  // namespace
}  // namespace tandem::vision::detail

/// Whether the bytes were taken.
bool parses(std::string_view bytes) {
  try {
    if (!bytes.empty()) tandem::vision::detail::parse(bytes[0], bytes.substr(1));
    return true;
  } catch (const tandem::Error&) {
    return false;
  }
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  parses({reinterpret_cast<const char*>(data), size});
  return 0;
}
