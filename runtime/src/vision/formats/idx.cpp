#include <cstdint>
#include <string>
#include <utility>

#include "tandem/error.h"
#include "vision/formats/arrays.h"
#include "vision/formats/bytes.h"

namespace tandem::vision::detail {

ByteArray parse_idx(std::string bytes) {
  const bool is_gzipped = bytes.starts_with("\x1f\x8b");
  const auto head = [&](std::int64_t count) {
    return is_gzipped ? inflate_bytes(bytes, count, false)
                      : std::string(ByteReader(bytes).take(count));
  };
  const auto magic = head(4);
  if (!magic.starts_with({"\0\0\x08", 3}) || magic[3] < 1 || magic[3] > 3) {
    throw Error("it is not an IDX file of bytes in 1 to 3 dimensions");
  }
  ByteArray array{.offset = 4 + (4 * magic[3]), .size = 1};
  const auto header = head(array.offset);
  for (ByteReader sizes(std::string_view(header).substr(4)); !sizes.rest().empty();) {
    const std::int64_t size = __builtin_bswap32(sizes.number<std::uint32_t>());
    if (size == 0 || size > kMostArrayBytes / array.size) {
      throw Error("it announces a dimension of ", size, "; the limit is 1 to ", kMostArrayBytes,
                  " bytes in all");
    }
    array.shape.push_back(size);
    array.size *= size;
  }
  const auto total = array.offset + array.size;
  array.storage = is_gzipped ? inflate_bytes(bytes, total, true) : std::move(bytes);
  if (std::ssize(array.storage) != total) {
    throw Error("it has ", array.storage.size(), " bytes, but announces ", total);
  }
  return array;
}

}  // namespace tandem::vision::detail
