#include "vision/formats/bytes.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <new>

#include "vision/image.h"

namespace tandem::vision::detail {

std::string inflate_bytes(std::string_view stream, std::int64_t count, bool is_all) {
  const auto packed = static_cast<std::int64_t>(stream.size());
  if (count > kMostArrayBytes) {
    throw Error("it announces ", count, " bytes; the limit is ", kMostArrayBytes);
  }
  if (count > packed * kMostDeflation) {
    throw Error("it is cut off: ", packed, " compressed bytes cannot hold ", count);
  }
  z_stream state{};
  constexpr int kZlibOrGzip = 32;
  if (inflateInit2(&state, MAX_WBITS + kZlibOrGzip) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> closer(&state, inflateEnd);

  const std::int64_t room = is_all ? count + 1 : count;
  std::string bytes(room, '\0');
  std::int64_t read = 0;
  std::int64_t written = 0;
  int status = Z_OK;
  while (status == Z_OK && written < room) {
    constexpr std::int64_t kPiece = 1 << 30;  // zlib counts in 32 bits
    state.next_in = reinterpret_cast<const Bytef*>(stream.data() + read);
    state.avail_in = std::min(kPiece, packed - read);
    state.next_out = reinterpret_cast<Bytef*>(bytes.data() + written);
    state.avail_out = std::min(kPiece, room - written);
    status = inflate(&state, Z_NO_FLUSH);
    read = reinterpret_cast<const char*>(state.next_in) - stream.data();
    written = reinterpret_cast<char*>(state.next_out) - bytes.data();
  }
  if (state.msg != nullptr) throw Error("its compressed data is damaged: ", state.msg);
  if (written > count) throw Error("it holds more than the ", count, " bytes that it announces");
  if (written < count || (is_all && status != Z_STREAM_END)) throw Error("it is cut off");
  bytes.resize(count);
  return bytes;
}

}  // namespace tandem::vision::detail
