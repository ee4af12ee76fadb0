#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <iomanip>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "tandem/error.h"  // for concat(parts...), which Error needs too

// Reading and writing text. Letters are those of ASCII, whatever the locale.
namespace tandem::detail {

/// What some editors put at the start of a UTF-8 file.
inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

inline bool is_utf16(std::string_view head) {
  return head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff");
}

inline std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

/// The text in a file's `bytes`, without a byte-order mark. Refuses UTF-16 and binary data, and
/// leaves naming the file to the caller.
inline std::string_view utf8_text(std::string_view bytes) {
  if (is_utf16(bytes) || bytes.find('\0') != std::string_view::npos)
    throw Error("it is not UTF-8 text; save it as that");
  return without_byte_order_mark(bytes);
}

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const auto first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return text.substr(text.size());
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

constexpr bool is_letter(char byte) {
  return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

constexpr bool is_alphanumeric(char byte) {
  return is_letter(byte) || (byte >= '0' && byte <= '9');
}

constexpr char lower_case(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = lower_case(letter);
  return lower;
}

/// Views of the parts between separators. Empty parts are kept, so there is at least one.
inline std::vector<std::string_view> split_text(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (;;) {
    const auto end = text.find(separator);
    parts.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

/// The items of a range, streamed with `separator` between them.
template <typename Range>
std::string join(Range&& items, std::string_view separator) {
  std::string text;
  bool is_first = true;
  for (const auto& item : items) {
    text += concat(is_first ? std::string_view() : separator, item);
    is_first = false;
  }
  return text;
}

/// Such as "'train', 'val'".
template <typename Range>
std::string quoted_list(Range&& names) {
  std::string text;
  for (const auto& name : names) text += concat(text.empty() ? "'" : ", '", name, "'");
  return text;
}

/// Untrusted text with '?' in place of each control character, for a terminal or a log.
inline std::string printable(std::string_view text) {
  std::string shown(text);
  for (char& byte : shown) {
    if (static_cast<unsigned char>(byte) < ' ' || byte == '\x7f') byte = '?';
  }
  return shown;
}

/// The start of untrusted text, printable and in quotes, for a message.
inline std::string excerpt(std::string_view text) {
  constexpr std::size_t kShown = 60;
  return concat("'", printable(text.substr(0, kShown)), text.size() > kShown ? "...'" : "'");
}

/// Empty unless all of `text` is one number that fits. An integer may be given a `base`.
template <typename Number, typename... Base>
std::optional<Number> to_number(std::string_view text, Base... base) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

/// The shortest text that `to_number` reads back as the same number.
template <typename Number>
std::string format_exact(Number number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

inline std::string format_fixed(double value, int decimals) {
  return concat(std::fixed, std::setprecision(decimals), value);
}

/// Such as "12.5 MiB" or "1.25 GiB".
inline std::string format_bytes(double bytes) {
  return bytes < (1 << 30) ? format_fixed(bytes / (1 << 20), 1) + " MiB"
                           : format_fixed(bytes / (1 << 30), 2) + " GiB";
}

/// Two lower-case digits for each byte.
inline std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kHexDigits[byte >> 4], kHexDigits[byte & 15]};
  return text;
}

}  // namespace tandem::detail
