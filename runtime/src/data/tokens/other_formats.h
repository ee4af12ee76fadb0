#pragma once

#include <span>
#include <string>
#include <string_view>

#include "data/storage/blob.h"

// Recognises files that could be mistaken for raw tokens or text. Each call names the file's
// format, such as "a zip archive", or returns an empty string.
namespace tandem::detail {

inline constexpr std::string_view kMegatronMagic("MMIDIDX\0\0", 9);

/// By its magic number. `head` is the file's first KiB.
std::string_view format_by_magic(const Blob& file, std::string_view head);
/// By the name of a file that is not text.
std::string_view format_by_suffix(std::string_view name);
/// By the values in some `probes` of raw tokens, which start at multiples of 8 bytes.
std::string_view format_by_values(std::span<const std::string> probes);
/// By the first bytes of a file that has no zero byte among them.
std::string_view format_if_not_text(const std::string& head);

}  // namespace tandem::detail
