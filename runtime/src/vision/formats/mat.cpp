#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "vision/formats/arrays.h"
#include "vision/formats/bytes.h"

namespace tandem::vision::detail {
namespace {

constexpr std::uint32_t kMatUInt8 = 2;
constexpr std::uint32_t kMatMatrix = 14;
constexpr std::uint32_t kMatCompressed = 15;
constexpr std::int64_t kMostLabels = 1 << 24;

struct MatElement {
  std::uint32_t type;
  std::string_view payload;
};

MatElement next_element(ByteReader& reader) {
  const auto type = reader.number<std::uint32_t>();
  // A short element has its length in the type's upper half.
  if (type >> 16 != 0) return {type & 0xffff, reader.take(4).substr(0, type >> 16)};
  const auto payload = reader.take(reader.number<std::uint32_t>());
  if (type != kMatCompressed) reader.take(std::min(-payload.size() % 8, reader.rest().size()));
  return {type, payload};
}

template <typename T>
std::vector<double> numbers_as(std::string_view payload) {
  if (payload.size() / sizeof(T) > kMostLabels) {
    throw Error("it has an array of more than ", kMostLabels, " numbers");
  }
  std::vector<double> numbers;
  for (ByteReader reader(payload); !reader.rest().empty();) {
    numbers.push_back(static_cast<double>(reader.number<T>()));
  }
  return numbers;
}

// MATLAB stores values in the narrowest type that holds them, whatever the array's class.
std::vector<double> numbers_of(const MatElement& element) {
  switch (element.type) {
    case 1: return numbers_as<std::int8_t>(element.payload);
    case kMatUInt8: return numbers_as<std::uint8_t>(element.payload);
    case 3: return numbers_as<std::int16_t>(element.payload);
    case 4: return numbers_as<std::uint16_t>(element.payload);
    case 5: return numbers_as<std::int32_t>(element.payload);
    case 6: return numbers_as<std::uint32_t>(element.payload);
    case 7: return numbers_as<float>(element.payload);
    case 9: return numbers_as<double>(element.payload);
    case 12: return numbers_as<std::int64_t>(element.payload);
    case 13: return numbers_as<std::uint64_t>(element.payload);
    default: throw Error("y has elements of type ", element.type, ", which are not numbers");
  }
}

/// `matrix` is a whole element.
void read_variable(std::string matrix, Digits& digits) {
  ByteReader outer(matrix);
  ByteReader parts(next_element(outer).payload);
  next_element(parts);  // its class and flags
  ByteReader sizes(next_element(parts).payload);
  const auto name = next_element(parts).payload;
  if (name == "y") digits.labels = numbers_of(next_element(parts));
  if (name != "X") return;

  const auto values = next_element(parts);
  if (values.type != kMatUInt8) throw Error("X does not hold bytes; save it as uint8");
  ByteArray images{.offset = values.payload.data() - matrix.data(),
                   .size = std::ssize(values.payload)};
  if (sizes.rest().size() > 16) throw Error("X has more than four dimensions");
  while (!sizes.rest().empty()) images.shape.push_back(sizes.number<std::int32_t>());
  images.shape.resize(4, 1);  // MATLAB drops a last dimension of 1
  constexpr std::int64_t kImage = 32 * 32 * 3;
  if (images.size % kImage != 0 ||
      images.shape != std::vector<std::int64_t>{32, 32, 3, images.size / kImage}) {
    throw Error("X does not hold 32 x 32 x 3 x N bytes");
  }
  images.storage = std::move(matrix);
  digits.images = std::move(images);
}

}  // namespace

Digits parse_mat(std::string_view bytes) {
  ByteReader reader(bytes);
  if (reader.take(128).substr(124) != std::string_view("\0\1IM", 4)) {
    throw Error("it is not a little-endian MATLAB file of level 5; save it with -v7");
  }
  Digits digits;
  std::int64_t unpacked = 0;
  while (!reader.rest().empty()) {
    const auto rest = reader.rest();
    const auto [type, payload] = next_element(reader);
    if (type == kMatMatrix) {
      read_variable(std::string(rest.substr(0, rest.size() - reader.rest().size())), digits);
    } else if (type == kMatCompressed) {
      const auto tag = inflate_bytes(payload, 8, false);
      const auto size = std::int64_t{8} + ByteReader(tag.substr(4)).number<std::uint32_t>();
      unpacked += size;
      if (unpacked > kMostArrayBytes) {
        throw Error("it announces ", unpacked, " bytes; the limit is ", kMostArrayBytes);
      }
      read_variable(inflate_bytes(payload, size, true), digits);
    }
  }
  if (digits.images.size == 0) throw Error("it has no images in a variable X");
  if (std::ssize(digits.labels) != digits.images.shape[3]) {
    throw Error("X has ", digits.images.shape[3], " images, but y has ", digits.labels.size(),
                " labels");
  }
  return digits;
}

}  // namespace tandem::vision::detail
