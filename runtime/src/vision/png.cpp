#include <png.h>

#include <array>
#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "tandem/error.h"
#include "vision/image.h"

namespace tandem::vision::detail {
namespace {

/// libpng's state for one file.
class PngState {
 public:
  explicit PngState(std::string_view bytes)
      : rest_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                    [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) {
      png_destroy_read_struct(&png_, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_set_read_fn(png_, this, [](png_structp png, png_bytep to, std::size_t count) {
      auto& rest = static_cast<PngState*>(png_get_io_ptr(png))->rest_;
      if (rest.size() < count) png_error(png, "it is cut off");
      rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
    });
  }
  ~PngState() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngState(const PngState&) = delete;
  PngState& operator=(const PngState&) = delete;

  /// Turns libpng's errors into exceptions. They jump out of `calls`, which must own nothing.
  template <typename Calls>
  void run(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) throw Error("bad PNG: ", message_.data());
    calls(png_, info_);
  }

 private:
  static void fail(png_structp png, png_const_charp reason) {
    auto& message = static_cast<PngState*>(png_get_error_ptr(png))->message_;
    std::snprintf(message.data(), message.size(), "%s", reason);
    png_longjmp(png, 1);
  }

  std::string_view rest_;
  std::array<char, 200> message_{};
  png_structp png_;
  png_infop info_;
};

std::size_t chunk_length(std::string_view bytes, std::size_t at) {
  return png_get_uint_32(reinterpret_cast<png_const_bytep>(&bytes[at]));
}

// libpng allocates a chunk's length before it reads the chunk.
void check_chunk_lengths(std::string_view bytes) {
  for (std::size_t at = 8; at + 8 <= bytes.size();) {
    const auto length = chunk_length(bytes, at);
    if (length > bytes.size() - at) throw Error("bad PNG: it is cut off");
    if (bytes.substr(at + 4, 4) == "IDAT") return;
    at += length + 12;
  }
}

class Png final : public Image {
 public:
  explicit Png(std::string_view bytes) : bytes_(bytes), state_(bytes) {
    check_chunk_lengths(bytes);
    int bits = 0;
    state_.run([&](png_structp png, png_infop info) {
      // Text, gamma and colour profiles, which Pillow does not apply either.
      png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(png, info);
      extent_ = {static_cast<int>(png_get_image_width(png, info)),
                 static_cast<int>(png_get_image_height(png, info))};
      bits = png_get_bit_depth(png, info) * png_get_channels(png, info);
    });
    check_extent(extent_.width, extent_.height);
    if (count() * bits / 8 > kMostDeflation * static_cast<std::int64_t>(bytes.size())) {
      throw Error("bad PNG: it is cut off, or too short for ", count(), " pixels");
    }
  }

  Extent extent() const override { return extent_; }

  std::string_view exif() const override {
    for (std::size_t at = 8; at + 8 <= bytes_.size(); at += chunk_length(bytes_, at) + 12) {
      if (bytes_.substr(at + 4, 4) == "eXIf")
        return bytes_.substr(at + 8, chunk_length(bytes_, at));
    }
    return {};
  }

  Pixels decode(const Rect& part, std::vector<Pixel>& buffer) override {
    Pixel* to = room_in(buffer, count());
    state_.run([&](png_structp png, png_infop info) {
      png_set_expand(png);
      png_set_strip_16(png);
      png_set_gray_to_rgb(png);
      png_set_filler(png, 0, PNG_FILLER_AFTER);
      const int passes = png_set_interlace_handling(png);
      png_read_update_info(png, info);
      if (png_get_rowbytes(png, info) != extent_.width * sizeof(Pixel)) {
        png_error(png, "its pixel format is unknown");
      }
      for (int pass = 0; pass < passes; ++pass) {
        for (std::int64_t y = 0; y < extent_.height; ++y) {
          png_read_row(png, reinterpret_cast<png_bytep>(to + (y * extent_.width)), nullptr);
        }
      }
    });
    return Pixels{to, extent_.width}.from(part.x, part.y);
  }

 private:
  std::int64_t count() const { return std::int64_t{extent_.width} * extent_.height; }

  std::string_view bytes_;
  PngState state_;
  Extent extent_;
};

}  // namespace

std::unique_ptr<Image> open_png(std::string_view bytes) { return std::make_unique<Png>(bytes); }

}  // namespace tandem::vision::detail
