#include "data/tokens/token_format.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "data/tokens/other_formats.h"
#include "io/bytes.h"
#include "io/checksum.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kProbeBytes = 1024;
constexpr std::int64_t kLongestNumpyHeader = 1 << 16;

template <typename... Parts>
[[noreturn]] void refuse_file(const Blob& file, const Parts&... reason) {
  throw Error("'", file.name(), "' ", reason...);
}

std::uint64_t number_at(const Blob& file, std::int64_t offset, std::int64_t bytes) {
  const auto text = file.some(offset, bytes);
  if (std::ssize(text) < bytes)
    refuse_file(file, "is cut off at byte ", file.size(), ", in its header");
  return little_endian(text);
}

void check_count(const Blob& file, const TokenFormat& format, std::uint64_t count,
                 const std::string& source) {
  const auto bytes = file.size() - format.offset;
  if (bytes % format.width == 0 && std::cmp_equal(bytes / format.width, count)) return;
  refuse_file(
      file,
      std::cmp_less(bytes / format.width, count) ? "is cut off: it ends" : "is too long: it ends",
      " at byte ", file.size(), ", but ", source, " gives ", count, " tokens of ", format.width,
      " bytes from byte ", format.offset);
}

TokenFormat numpy_format(const Blob& file) {
  const auto version = number_at(file, 6, 1);
  if (version < 1 || version > 3) refuse_file(file, "is a NumPy file of unknown version ", version);
  const std::int64_t start = version == 1 ? 10 : 12;
  const auto length = static_cast<std::int64_t>(number_at(file, 8, start - 8));
  if (length > kLongestNumpyHeader)
    refuse_file(file, "has a NumPy header of ", length, " bytes; the limit is ",
                kLongestNumpyHeader);
  if (start + length > file.size())
    refuse_file(file, "is cut off at byte ", file.size(), ", in its header");
  const auto text = file.some(start, length);
  NumpyHeader header;
  try {
    header = parse_numpy_header(text);
  } catch (const Error& error) {
    refuse_file(file, error.what());
  }
  header.format.offset = start + length;
  check_count(file, header.format, header.count, "its NumPy header");
  return header.format;
}

TokenFormat llmc_format(const Blob& file, int width, std::uint64_t known_version) {
  const TokenFormat format = {.offset = 1024, .width = width};
  if (file.size() < format.offset)
    refuse_file(file, "is cut off at byte ", file.size(), ", in its llm.c header");
  if (const auto version = number_at(file, 4, 4); version != known_version)
    refuse_file(file, "is an llm.c file of version ", version, "; only ", known_version,
                " is known");
  check_count(file, format, number_at(file, 8, 4), "its llm.c header");
  return format;
}

// Only the last sequence is looked at, so that this takes no longer for a larger corpus.
TokenFormat megatron_format(const Blob& file, const Blob& index) {
  constexpr std::int64_t kHeader = 34;
  if (const auto version = number_at(index, 9, 8); version != 1)
    refuse_file(index, "is a Megatron index of unknown version ", version);
  constexpr std::array kWidths = {0, 1, 1, 2, 4, 8, 0, 0, 2};
  const auto code = number_at(index, 17, 1);
  if (code >= kWidths.size() || kWidths[code] == 0)
    refuse_file(index, "is a Megatron index of element type ", code, ", which is not an integer");
  const TokenFormat format = {.width = kWidths[code], .is_signed = code != 1 && code != 8};

  const auto sequences = number_at(index, 18, 8);
  const auto boundaries = number_at(index, 26, 8);
  const auto room = static_cast<std::uint64_t>(index.size() - kHeader);
  if (sequences > room / 12 || boundaries > (room - (12 * sequences)) / 8) {
    refuse_file(index, "is cut off at byte ", index.size(), ": it should list ", sequences,
                " sequences and ", boundaries, " boundaries");
  }
  std::uint64_t tokens = 0;
  if (const auto count = static_cast<std::int64_t>(sequences); count > 0) {
    tokens = (number_at(index, kHeader + (12 * count) - 8, 8) / format.width) +
             number_at(index, kHeader + (4 * count) - 4, 4);
  }
  check_count(file, format, tokens, concat("'", index.name(), "'"));
  return format;
}

TokenFormat headerless_format(const Blob& file, std::string_view head, bool expects_tokens) {
  const auto refuse_if = [&](std::string_view other) {
    if (!other.empty())
      refuse_file(file, "is ", other, "; use UTF-8 text, or raw, llm.c, Megatron or NumPy tokens");
  };
  refuse_if(format_by_magic(file, head));
  if (expects_tokens) {
    refuse_if(format_by_suffix(file.name()));
    return {.kind = TokenFormat::Kind::kRaw};
  }
  if (is_utf16(head) || head.starts_with(std::string_view("\0\0\xfe\xff", 4)))
    refuse_if("UTF-16 or UTF-32 text");
  const auto start = file.some(0, 1 << 14);
  const bool has_zero = start.find('\0') != std::string::npos;
  const auto unlike = has_zero ? std::string_view() : format_if_not_text(start);
  if (has_zero || !unlike.empty()) refuse_if(format_by_suffix(file.name()));
  if (has_zero) return {.kind = TokenFormat::Kind::kRaw};
  refuse_if(unlike);
  return {.kind = TokenFormat::Kind::kText,
          .offset = head.starts_with(kByteOrderMark) ? std::ssize(kByteOrderMark) : 0,
          .has_crlf = head.find("\r\n") != std::string_view::npos};
}

// Taken as 16-bit values, every second one of 32-bit tokens is an upper half, and so is tiny.
int guess_width(const Blob& file, const std::array<std::string, 3>& probes) {
  std::array<std::uint64_t, 4> largest = {};  // by place in 8 bytes
  std::array<int, 4> nonzero = {};
  for (const std::string_view probe : probes) {
    for (std::size_t i = 0; i + 2 <= probe.size(); i += 2) {
      const auto half = little_endian(probe.substr(i, 2));
      largest[i / 2 % 4] = std::max(largest[i / 2 % 4], half);
      nonzero[i / 2 % 4] += half != 0 ? 1 : 0;
    }
  }
  const auto upper = std::max(largest[1], largest[3]);
  const auto lower = std::max(largest[0], largest[2]);
  if (upper >= 16) return 2;
  if (nonzero[0] + nonzero[2] < 8 * std::min<std::int64_t>(3, 1 + (file.size() / kProbeBytes)))
    return 0;
  if (upper > 0 && lower < 256) return 2;
  return largest[2] == 0 && largest[3] == 0 ? 8 : 4;
}

template <typename Token>
void widen_as(const char* bytes, std::span<std::int64_t> tokens, bool big_endian) {
  // From the end and in blocks, so that nothing is overwritten before it is read.
  std::array<Token, 256> block;
  for (auto end = tokens.size(); end > 0;) {
    const auto count = std::min(end, block.size());
    end -= count;
    std::memcpy(block.data(), bytes + (end * sizeof(Token)), count * sizeof(Token));
    for (std::size_t i = 0; big_endian && i < count; ++i)
      std::ranges::reverse(std::as_writable_bytes(std::span(&block[i], 1)));
    std::copy_n(block.begin(), count, tokens.subspan(end).begin());
  }
}

}  // namespace

TokenFormat detect_format(const Blob& file, const Blob* index, bool expects_tokens) {
  const auto head = file.some(0, kProbeBytes);
  TokenFormat format;
  if (head.starts_with("\x93NUMPY")) {
    format = numpy_format(file);
  } else if (head.starts_with("\x88\xd8\x34\x01")) {
    format = llmc_format(file, 2, 1);
  } else if (head.starts_with("\xa1\xd9\x34\x01")) {
    format = llmc_format(file, 4, 7);
  } else if (index != nullptr) {
    if (index->some(0, std::ssize(kMegatronMagic)) != kMegatronMagic)
      refuse_file(*index, "is not a Megatron index; move it away if '", file.name(),
                  "' is raw tokens");
    format = megatron_format(file, *index);
  } else {
    format = headerless_format(file, head, expects_tokens);
  }

  const auto spare = std::max<std::int64_t>(0, file.size() - format.offset - kProbeBytes);
  std::array<std::string, 3> probes = {file.some(format.offset, kProbeBytes)};
  if (spare > 0) {
    probes[1] = file.some(format.offset + (spare / 16 * 8), kProbeBytes);
    probes[2] = file.some(format.offset + (spare / 8 * 8), kProbeBytes + 8);
  }
  for (const auto& probe : probes) format.digest = combine(format.digest, hash_bytes(probe));
  if (format.kind == TokenFormat::Kind::kRaw) {
    format.width = guess_width(file, probes);
    format.lookalike = format_by_values(probes);
  }
  return format;
}

void widen(const TokenFormat& format, const void* bytes, std::span<std::int64_t> tokens) {
  const auto widen_any =
      format.width == 1   ? (format.is_signed ? widen_as<std::int8_t> : widen_as<std::uint8_t>)
      : format.width == 2 ? (format.is_signed ? widen_as<std::int16_t> : widen_as<std::uint16_t>)
      : format.width == 4 ? (format.is_signed ? widen_as<std::int32_t> : widen_as<std::uint32_t>)
                          : widen_as<std::int64_t>;
  widen_any(static_cast<const char*>(bytes), tokens, format.big_endian);
}

}  // namespace tandem::detail
