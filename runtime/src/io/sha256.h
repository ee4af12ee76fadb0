#pragma once

#include <string>
#include <string_view>

namespace tandem::detail {

/// The 32 bytes of the digest (FIPS 180-4).
std::string sha256(std::string_view message);
/// The 32 bytes of the code (RFC 2104).
std::string hmac_sha256(std::string_view key, std::string_view message);

}  // namespace tandem::detail
