#include "vision/image.h"

#include <algorithm>

#include "tandem/error.h"

namespace tandem::vision::detail {

std::string_view image_format(std::string_view bytes) {
  using namespace std::string_view_literals;
  struct Signature {
    std::string_view format;
    /// A question mark stands for any byte.
    std::string_view bytes;
    std::size_t offset = 0;
  };
  static constexpr Signature kSignatures[] = {{"JPEG", "\xff\xd8\xff"},
                                              {"PNG", "\x89PNG\r\n\x1a\n"},
                                              {"BMP", "BM????\0\0\0\0"sv},
                                              {"GIF", "GIF8?a"},
                                              {"PBM", "P4\n"},
                                              {"PGM", "P5\n"},
                                              {"PGM", "P5 "},
                                              {"PPM", "P6\n"},
                                              {"PPM", "P6 "},
                                              {"TIFF", "II*\0"sv},
                                              {"TIFF", "MM\0*"sv},
                                              {"WebP", "RIFF????WEBP"},
                                              {"AVIF", "ftypavi", 4},
                                              {"HEIF", "ftyphei", 4},
                                              {"HEIF", "ftypmif1", 4},
                                              {"JPEG 2000", "jP  \r\n", 4},
                                              {"JPEG XL", "JXL \r\n", 4},
                                              {"JPEG XL", "\xff\x0a"},
                                              {"DICOM", "DICM", 128}};
  const auto fits = [](char wanted, char found) { return wanted == '?' || wanted == found; };
  for (const auto& [format, start, offset] : kSignatures) {
    const auto found = bytes.substr(std::min(offset, bytes.size()), start.size());
    if (std::ranges::equal(start, found, fits)) return format;
  }
  return {};
}

std::unique_ptr<Image> open_image(std::string_view bytes) {
  const auto format = image_format(bytes);
  if (format == "JPEG") return open_jpeg(bytes);
  if (format == "PNG") return open_png(bytes);
  if (format == "WebP") return open_webp(bytes);
  if (bytes.empty()) throw Error("it is empty");
  if (format.empty()) throw Error("it is not a JPEG, PNG or WebP file");
  throw Error("it is a ", format, " file; convert it to JPEG, PNG or WebP");
}

void check_extent(std::int64_t width, std::int64_t height) {
  if (width >= 1 && height >= 1 && width <= kMostPixels / height) return;
  throw Error("an image of height ", height, " and width ", width, " is outside the limit of 1 to ",
              kMostPixels, " pixels");
}

Pixels PlanarImage::decode(const Rect& part, std::vector<Pixel>& buffer) {
  const auto [width, height] = layout_.extent;
  const std::int64_t count = std::int64_t{width} * height;
  const std::int64_t plane = layout_.channels == 3 ? count : 0;
  const auto* from = reinterpret_cast<const std::uint8_t*>(bytes_);
  const auto pixel = [=](std::int64_t at) -> Pixel {
    return from[at] | (from[at + plane] << 8) | (from[at + (2 * plane)] << 16);
  };
  Pixel* to = room_in(buffer, count);
  if (layout_.column_major) {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) to[(y * width) + x] = pixel((x * height) + y);
    }
  } else {
    for (std::int64_t at = 0; at < count; ++at) to[at] = pixel(at);
  }
  return Pixels{to, width}.from(part.x, part.y);
}

}  // namespace tandem::vision::detail
