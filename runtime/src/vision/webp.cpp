#include <webp/decode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "tandem/error.h"
#include "vision/image.h"

namespace tandem::vision::detail {
namespace {

// The file is a RIFF chunk that holds "WEBP" and more chunks. Each starts with its name and length.
constexpr std::size_t kRiffHeader = 8;
// Colour is interpolated between neighbours, which a part's edge must have too.
constexpr int kWebpMargin = 2;

std::size_t riff_length(std::string_view bytes, std::size_t at) {
  std::uint32_t length = 0;
  std::memcpy(&length, &bytes[at + 4], sizeof length);
  return length;
}

void check_webp(VP8StatusCode status) {
  switch (status) {
    case VP8_STATUS_OK: return;
    case VP8_STATUS_OUT_OF_MEMORY: throw std::bad_alloc();
    case VP8_STATUS_UNSUPPORTED_FEATURE:
      throw Error("bad WebP: it is damaged, or has a feature that libwebp lacks");
    default: throw Error("bad WebP: it is damaged");
  }
}

class Webp final : public Image {
 public:
  explicit Webp(std::string_view bytes)
      : bytes_(bytes.substr(0, kRiffHeader + riff_length(bytes, 0))) {
    // libwebp would not notice, if the wanted part comes before the cut.
    if (bytes_.size() < kRiffHeader + riff_length(bytes, 0)) throw Error("bad WebP: it is cut off");
    if (WebPInitDecoderConfig(&config_) == 0)
      throw Error("this libwebp is of another version than Tandem was built with");
    check_webp(WebPGetFeatures(data(), bytes_.size(), &config_.input));
    if (config_.input.has_animation != 0)
      throw Error("it is an animated WebP file; save one of its frames as a still image");
    check_extent(config_.input.width, config_.input.height);
  }

  Extent extent() const override { return {config_.input.width, config_.input.height}; }

  std::string_view exif() const override {
    for (std::size_t at = kRiffHeader + 4; at + kRiffHeader <= bytes_.size();) {
      const auto length = riff_length(bytes_, at);
      if (bytes_.substr(at, 4) == "EXIF") return bytes_.substr(at + kRiffHeader, length);
      at += kRiffHeader + length + (length % 2);
    }
    return {};
  }

  Pixels decode(const Rect& part, std::vector<Pixel>& buffer) override {
    const auto [width, height] = extent();
    auto& options = config_.options;
    options.use_cropping = 1;
    // Even, since a lossy file has one colour for two rows and columns.
    options.crop_left = std::max(0, part.x - kWebpMargin) & ~1;
    options.crop_top = std::max(0, part.y - kWebpMargin) & ~1;
    options.crop_width = std::min(width, part.x + part.width + kWebpMargin) - options.crop_left;
    options.crop_height = std::min(height, part.y + part.height + kWebpMargin) - options.crop_top;

    const std::int64_t count = std::int64_t{options.crop_width} * options.crop_height;
    Pixel* to = room_in(buffer, count);
    config_.output.colorspace = MODE_RGBA;
    config_.output.is_external_memory = 1;
    config_.output.u.RGBA = {.rgba = reinterpret_cast<std::uint8_t*>(to),
                             .stride = options.crop_width * static_cast<int>(sizeof(Pixel)),
                             .size = static_cast<std::size_t>(count) * sizeof(Pixel)};
    check_webp(WebPDecode(data(), bytes_.size(), &config_));
    return Pixels{to, options.crop_width}.from(part.x - options.crop_left,
                                               part.y - options.crop_top);
  }

 private:
  const std::uint8_t* data() const { return reinterpret_cast<const std::uint8_t*>(bytes_.data()); }

  std::string_view bytes_;
  WebPDecoderConfig config_{};
};

}  // namespace

std::unique_ptr<Image> open_webp(std::string_view bytes) { return std::make_unique<Webp>(bytes); }

}  // namespace tandem::vision::detail
