#include "vision/exif.h"

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tandem::vision::detail {
namespace {

struct Turn {
  bool is_transposed;
  /// Whether the stored columns, and the stored rows, run backwards.
  bool reverses_x;
  bool reverses_y;
};

constexpr Turn kTurns[] = {{false, false, false}, {false, true, false}, {false, true, true},
                           {false, false, true},  {true, false, false}, {true, false, true},
                           {true, true, true},    {true, true, false}};

class UprightImage final : public Image {
 public:
  UprightImage(std::unique_ptr<Image> stored, int orientation)
      : stored_(std::move(stored)), orientation_(orientation) {}

  Extent extent() const override { return upright_extent(stored_->extent(), orientation_); }

  Pixels decode(const Rect& part, std::vector<Pixel>& buffer) override {
    const auto [is_transposed, reverses_x, reverses_y] = kTurns[orientation_ - 1];
    Rect from = is_transposed ? Rect{part.y, part.x, part.height, part.width} : part;
    if (reverses_x) from.x = stored_->extent().width - from.x - from.width;
    if (reverses_y) from.y = stored_->extent().height - from.y - from.height;
    thread_local std::vector<Pixel> stored_buffer;
    const Pixels pixels = stored_->decode(from, stored_buffer);

    const Pixel* corner =
        pixels.from(reverses_x ? from.width - 1 : 0, reverses_y ? from.height - 1 : 0).first;
    std::ptrdiff_t right = reverses_x ? -1 : 1;
    std::ptrdiff_t down = reverses_y ? -pixels.stride : pixels.stride;
    if (is_transposed) std::swap(right, down);
    Pixel* to = room_in(buffer, std::int64_t{part.width} * part.height);
    for (int y = 0; y < part.height; ++y) {
      for (int x = 0; x < part.width; ++x) *to++ = corner[(y * down) + (x * right)];
    }
    return {buffer.data(), part.width};
  }

 private:
  std::unique_ptr<Image> stored_;
  int orientation_;
};

}  // namespace

// The block is a TIFF file: the byte order, the place of a directory, and in that 12 bytes a tag.
int exif_orientation(std::string_view exif) {
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  const bool is_big_endian = exif.starts_with("MM");
  if (!is_big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](std::size_t at, std::size_t bytes) {
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= exif.size(); ++i) {
      const auto byte = exif[at + (is_big_endian ? i : bytes - 1 - i)];
      value = (value << 8) | static_cast<unsigned char>(byte);
    }
    return value;
  };
  constexpr std::size_t kOrientationTag = 0x112;
  constexpr std::size_t kLongType = 4;
  const auto directory = number(4, 4);
  for (std::size_t i = 0; i < number(directory, 2); ++i) {
    const auto entry = directory + 2 + (12 * i);
    if (number(entry, 2) != kOrientationTag) continue;
    const auto value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Extent upright_extent(Extent stored, int orientation) {
  return kTurns[orientation - 1].is_transposed ? Extent{stored.height, stored.width} : stored;
}

std::unique_ptr<Image> turn_upright(std::unique_ptr<Image> image) {
  const int orientation = exif_orientation(image->exif());
  if (orientation == 1) return image;
  return std::make_unique<UprightImage>(std::move(image), orientation);
}

}  // namespace tandem::vision::detail
