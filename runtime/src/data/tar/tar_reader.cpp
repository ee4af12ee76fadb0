#include "data/tar/tar_reader.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::int64_t kTarBlock = 512;
constexpr std::int64_t kLongestExtension = 1 << 20;

std::string_view up_to_zero(std::string_view text) { return text.substr(0, text.find('\0')); }

std::optional<std::int64_t> parse_count(std::string_view text, int base) {
  const auto value = to_number<std::int64_t>(text, base);
  if (!value || *value < 0) return {};
  return value;
}

std::optional<std::int64_t> header_number(std::string_view field) {
  if (field.front() == '\x80') {  // binary, for 8 GiB and more
    std::int64_t value = 0;
    for (const unsigned char byte : field.substr(1)) {
      if (value >> 54 != 0) return {};
      value = (value << 8) | byte;
    }
    return value;
  }
  field = up_to_zero(field);
  field.remove_prefix(std::min(field.size(), field.find_first_not_of(' ')));
  return field.empty() ? 0 : parse_count(field.substr(0, field.find(' ')), 8);
}

bool has_right_checksum(std::string_view header) {
  int sum = 8 * ' ';
  for (const unsigned char byte : header) sum += byte;
  for (const unsigned char byte : header.substr(148, 8)) sum -= byte;
  return header_number(header.substr(148, 8)) == sum;
}

std::string header_name(std::string_view header) {
  const auto prefix =
      header.substr(257, 6) == "ustar\0"sv ? up_to_zero(header.substr(345, 155)) : "";
  return std::string(prefix)
      .append(prefix.empty() ? "" : "/")
      .append(up_to_zero(header.substr(0, 100)));
}

// False for a name that belongs to no sample.
bool split_name(std::string_view name, TarMember& member) {
  const auto base = name.rfind('/') + 1;
  const auto dot = name.find('.', base);
  const auto top = name.substr(0, name.find('/'));
  if (dot == std::string_view::npos || dot == base) return false;
  if (top.size() >= 4 && top.starts_with("__") && top.ends_with("__")) return false;
  member.key = name.substr(0, dot);
  member.field = lower_case(name.substr(dot + 1));
  return true;
}

}  // namespace

void TarReader::refuse(const std::string& reason) const {
  throw Error("'", archive_.name(), "' ", reason);
}

std::optional<TarMember> TarReader::next() {
  Overrides overrides;
  for (auto begin = offset_;;) {
    if (offset_ == archive_.size() && !whole_) return {};
    if (archive_.size() - offset_ < kTarBlock)
      refuse(concat("is cut off at byte ", archive_.size()));
    std::array<char, kTarBlock> block;
    archive_.read(offset_, block.data(), kTarBlock);
    const std::string_view header(block.data(), kTarBlock);
    if (header.find_first_not_of('\0') == std::string_view::npos) {
      // Archives that were joined with cat, or a hole in one, would otherwise lose samples unseen.
      const auto rest = archive_.some(offset_ + kTarBlock, 1 << 16);
      const auto more = rest.find_first_not_of('\0');
      if (more == std::string::npos && archive_.size() - offset_ <= 1 << 20) return {};
      refuse(concat("goes on after its end at byte ", offset_, "; it is damaged, or several ",
                    "archives were joined"));
    }
    const auto stated_size = header_number(header.substr(124, 12));
    if (!has_right_checksum(header) || !stated_size) {
      refuse(offset_ == 0 && whole_ ? "is not a tar archive, plain or gzipped"
                                    : concat("has a damaged header at byte ", offset_));
    }
    const char type = header[156];
    const bool is_extension = "xgLK"sv.find(type) != std::string_view::npos;
    const bool has_data = "123456"sv.find(type) == std::string_view::npos;
    const auto size = !has_data      ? 0
                      : is_extension ? *stated_size
                                     : overrides.size.value_or(*stated_size);
    offset_ += kTarBlock;
    if (size > (archive_.size() - offset_) / kTarBlock * kTarBlock) {
      refuse(concat("is cut off at byte ", archive_.size(), ", in a member of ", size,
                    " bytes at byte ", offset_));
    }
    if (type == 'S')
      refuse(concat("has a sparse member at byte ", offset_, "; pack it without -S"));
    if (type == 'x' || type == 'L') read_extension(type, size, overrides);
    TarMember member = {.begin = begin, .data = offset_, .size = size};
    member.end = offset_ += (size + kTarBlock - 1) / kTarBlock * kTarBlock;
    if (is_extension) continue;
    const bool is_file = type == '0' || type == '\0' || type == '7';
    if (is_file && split_name(overrides.name ? *overrides.name : header_name(header), member))
      return member;
    overrides = {};
    begin = offset_;
  }
}

void TarReader::read_extension(char type, std::int64_t size, Overrides& overrides) const {
  if (size > kLongestExtension) {
    refuse(concat("has an extended header of ", size, " bytes at byte ", offset_, "; the limit is ",
                  kLongestExtension));
  }
  const auto text = archive_.some(offset_, size);
  if (type == 'L') {
    overrides.name = up_to_zero(text);
    return;
  }
  // Each record is "LENGTH KEY=VALUE\n", and its length counts all of that.
  for (std::string_view rest = text; !rest.empty();) {
    const auto space = rest.find(' ');
    const auto length =
        static_cast<std::size_t>(parse_count(rest.substr(0, space), 10).value_or(0));
    bool is_good = space != std::string_view::npos && length >= space + 2 && length <= rest.size();
    const auto record = is_good ? rest.substr(space + 1, length - space - 2) : "";
    if (record.starts_with("path=")) overrides.name = record.substr(5);
    if (record.starts_with("size=")) {
      overrides.size = parse_count(record.substr(5), 10);
      is_good = overrides.size.has_value();
    }
    if (record.starts_with("GNU.sparse."))
      refuse(concat("has a sparse member at byte ", offset_, "; pack it without -S"));
    if (!is_good) refuse(concat("has a damaged extended header at byte ", offset_));
    rest.remove_prefix(length);
  }
}

}  // namespace tandem::detail
