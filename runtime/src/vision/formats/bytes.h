#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::vision::detail {

using tandem::detail::excerpt;

/// The most of a data file that is held in memory, unpacked.
constexpr std::int64_t kMostArrayBytes = std::int64_t{1} << 32;

/// Takes bytes from the front of a buffer, and throws at its end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) {
      throw Error("it is cut off: ", count, " bytes are announced where ", rest_.size(), " follow");
    }
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  /// Little-endian.
  template <typename T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

 private:
  std::string_view rest_;
};

/// The first `count` bytes that a zlib or gzip stream holds. With `is_all`, the stream must end
/// there, with the right checksum. A count that the stream is too short for is refused at once.
std::string inflate_bytes(std::string_view stream, std::int64_t count, bool is_all);

}  // namespace tandem::vision::detail
