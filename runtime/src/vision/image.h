#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace tandem::vision::detail {

constexpr std::int64_t kMostPixels = std::int64_t{1} << 27;
constexpr std::int64_t kMostImageBytes = std::int64_t{1} << 30;
/// Deflate cannot shrink anything by more than this factor.
constexpr std::int64_t kMostDeflation = 1032;

/// How much of a file `image_format` looks at.
constexpr std::size_t kSignatureBytes = 132;
/// What comes before EXIF data in a JPEG file.
constexpr std::string_view kExifPrefix("Exif\0\0", 6);

/// Red in the lowest byte, then green and blue. The highest byte means nothing.
using Pixel = std::uint32_t;
static_assert(std::endian::native == std::endian::little);

struct Extent {
  int width = 0;
  int height = 0;
  bool operator==(const Extent&) const = default;
};

struct Rect {
  int x = 0;
  int y = 0;
  int width = 0;
  int height = 0;
};

/// A view of rows of pixels.
struct Pixels {
  const Pixel* row(int y) const { return first + (y * stride); }
  Pixels from(int x, int y) const { return {row(y) + x, stride}; }

  const Pixel* first = nullptr;
  std::ptrdiff_t stride = 0;
};

/// Makes room for `count` elements in a buffer that is used again and again.
template <typename T>
T* room_in(std::vector<T>& buffer, std::int64_t count) {
  if (static_cast<std::int64_t>(buffer.size()) < count) buffer.resize(count);
  return buffer.data();
}

/// An image whose size is known, and whose pixels have not been decoded yet.
class Image {
 public:
  Image() = default;
  virtual ~Image() = default;
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;

  virtual Extent extent() const = 0;
  /// The file's EXIF data, if any. Neither `extent` nor `decode` heeds it.
  virtual std::string_view exif() const { return {}; }
  /// Decodes `part`, which is not empty, and as little else as the format allows. Call it once.
  virtual Pixels decode(const Rect& part, std::vector<Pixel>& buffer) = 0;
};

/// The name of the image format that starts with these bytes; empty if none does.
std::string_view image_format(std::string_view bytes);
inline bool is_decoded(std::string_view format) {
  return format == "JPEG" || format == "PNG" || format == "WebP";
}

/// Chooses the decoder from the first bytes. `bytes` must outlive the result.
std::unique_ptr<Image> open_image(std::string_view bytes);
std::unique_ptr<Image> open_jpeg(std::string_view bytes);
std::unique_ptr<Image> open_png(std::string_view bytes);
std::unique_ptr<Image> open_webp(std::string_view bytes);

/// Throws unless an image of this size is within the limits.
void check_extent(std::int64_t width, std::int64_t height);

/// How an image lies in an array of bytes: one or three planes, one after the other.
struct PlaneLayout {
  std::int64_t bytes() const { return std::int64_t{channels} * extent.width * extent.height; }

  Extent extent;
  int channels = 3;
  bool column_major = false;
};

class PlanarImage final : public Image {
 public:
  PlanarImage(const char* bytes, const PlaneLayout& layout) : bytes_(bytes), layout_(layout) {}

  Extent extent() const override { return layout_.extent; }
  Pixels decode(const Rect& part, std::vector<Pixel>& buffer) override;

 private:
  const char* bytes_;
  PlaneLayout layout_;
};

}  // namespace tandem::vision::detail
