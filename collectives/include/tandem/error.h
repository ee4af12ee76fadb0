#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tandem {
namespace detail {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace detail

/// Every error that Tandem raises. The message is the parts, streamed one after the other.
class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(const std::string& first, const Parts&... rest)
      : std::runtime_error(detail::concat(first, rest...)) {}
};

}  // namespace tandem
