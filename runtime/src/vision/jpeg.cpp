#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

// It needs <cstdio> first.
#include <jpeglib.h>

#include "tandem/error.h"
#include "vision/image.h"

namespace tandem::vision::detail {
namespace {

// Each scan of a progressive file passes over the whole image. Encoders write about ten.
constexpr int kMostScans = 500;
// Colour is interpolated between neighbours, which a part's edge must have too.
constexpr int kChromaMargin = 4;

// As Pillow does it, which takes all four-channel files to be inverted, as Adobe writes them.
void convert_cmyk(std::span<Pixel> pixels) {
  for (auto& pixel : pixels) {
    const Pixel white = pixel >> 24;
    const auto channel = [&](int shift) {
      const Pixel ink = ((255 - ((pixel >> shift) & 255)) * white) + 128;
      return (white - (((ink >> 8) + ink) >> 8)) << shift;
    };
    pixel = channel(0) | channel(8) | channel(16);
  }
}

/// libjpeg's state. It keeps a file's tables for the next one, so it serves one file only.
class JpegState : public jpeg_decompress_struct {
 public:
  explicit JpegState(std::string_view bytes) : jpeg_decompress_struct{} {
    err = jpeg_std_error(&errors_);
    errors_.error_exit = [](j_common_ptr state) {
      state->err->format_message(state, of(state).message_.data());
      of(state).fail(of(state).message_.data());
    };
    errors_.emit_message = [](j_common_ptr, int) {};  // Pillow ignores warnings too
    client_data = this;
    run([&] { jpeg_create_decompress(this); });

    source_.next_input_byte = reinterpret_cast<const JOCTET*>(bytes.data());
    source_.bytes_in_buffer = bytes.size();
    source_.init_source = source_.term_source = [](j_decompress_ptr) {};
    source_.resync_to_restart = jpeg_resync_to_restart;
    // libjpeg's own source would make up the rest in grey.
    source_.fill_input_buffer = [](j_decompress_ptr state) -> boolean {
      of(state).fail("it is cut off");
    };
    source_.skip_input_data = [](j_decompress_ptr state, long count) {
      const auto skipped = std::min<std::size_t>(std::max(count, 0L), state->src->bytes_in_buffer);
      state->src->next_input_byte += skipped;
      state->src->bytes_in_buffer -= skipped;
    };
    src = &source_;
    monitor_.progress_monitor = [](j_common_ptr state) {
      if (of(state).input_scan_number > kMostScans) of(state).fail("it has more than 500 scans");
    };
    progress = &monitor_;
  }
  ~JpegState() { jpeg_destroy_decompress(this); }
  JpegState(const JpegState&) = delete;
  JpegState& operator=(const JpegState&) = delete;

  /// Turns libjpeg's errors into exceptions. They jump out of `calls`, which must own nothing.
  template <typename Calls>
  void run(const Calls& calls) {
    if (setjmp(jump_) != 0) throw Error("bad JPEG: ", reason_);
    calls();
  }

 private:
  template <typename State>
  static JpegState& of(State* state) {
    return *static_cast<JpegState*>(state->client_data);
  }
  [[noreturn]] void fail(const char* reason) {
    reason_ = reason;
    std::longjmp(jump_, 1);
  }

  jpeg_error_mgr errors_{};
  jpeg_source_mgr source_{};
  jpeg_progress_mgr monitor_{};
  std::jmp_buf jump_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
  const char* reason_ = "";
};

class Jpeg final : public Image {
 public:
  explicit Jpeg(std::string_view bytes) : state_(bytes) {
    state_.run([&] { jpeg_read_header(&state_, TRUE); });
    check_extent(state_.image_width, state_.image_height);
    state_.out_color_space = state_.num_components == 4 ? JCS_CMYK : JCS_EXT_RGBX;
    const auto scans = bytes.substr(bytes.size() - state_.src->bytes_in_buffer);
    header_ = bytes.substr(0, bytes.size() - scans.size());
    has_end_ = scans.rfind("\xff\xd9") != std::string_view::npos;
  }

  Extent extent() const override {
    return {static_cast<int>(state_.image_width), static_cast<int>(state_.image_height)};
  }

  // A segment is 0xff, a marker, and a length that counts itself.
  std::string_view exif() const override {
    const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(header_[at]); };
    for (std::size_t at = 2; at + 4 <= header_.size();) {
      if (byte(at) != 0xff || byte(at + 1) == 0xff) {  // padding
        ++at;
        continue;
      }
      const std::size_t length = std::max(2, (byte(at + 2) << 8) | byte(at + 3));
      const auto content = header_.substr(at + 4, length - 2);
      if (byte(at + 1) == JPEG_APP0 + 1 && content.starts_with(kExifPrefix)) return content;
      at += 2 + length;
    }
    return {};
  }

  Pixels decode(const Rect& part, std::vector<Pixel>& buffer) override {
    const auto [width, height] = extent();
    // A file that is cut off must fail whichever part is wanted.
    const int rows = has_end_ ? part.height : height - part.y;
    // Where a progressive file leaves out its last scans, whole blocks are smoothed into each
    // other.
    const int margin = state_.progressive_mode ? width : kChromaMargin;
    JDIMENSION left = std::max(0, part.x - margin);
    JDIMENSION columns = std::min(width, part.x + part.width + margin) - left;
    state_.run([&] {
      jpeg_start_decompress(&state_);
      jpeg_crop_scanline(&state_, &left, &columns);  // widens them to whole blocks
    });
    const std::int64_t count = std::int64_t{columns} * rows;
    Pixel* to = room_in(buffer, count);
    state_.run([&] {
      if (part.y > 0) jpeg_skip_scanlines(&state_, part.y);
      read_rows(to, columns, rows);
    });
    if (state_.out_color_space == JCS_CMYK) convert_cmyk({to, to + count});
    return Pixels{to, columns}.from(part.x - static_cast<int>(left), 0);
  }

 private:
  void read_rows(Pixel* to, std::int64_t stride, int count) {
    std::array<JSAMPROW, 16> rows{};
    for (int done = 0; done < count;) {
      const int wanted = std::min<int>(rows.size(), count - done);
      for (int i = 0; i < wanted; ++i) {
        rows[i] = reinterpret_cast<JSAMPROW>(to + ((done + i) * stride));
      }
      done += static_cast<int>(jpeg_read_scanlines(&state_, rows.data(), wanted));
    }
  }

  JpegState state_;
  std::string_view header_;
  bool has_end_ = false;
};

}  // namespace

std::unique_ptr<Image> open_jpeg(std::string_view bytes) { return std::make_unique<Jpeg>(bytes); }

}  // namespace tandem::vision::detail
