#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace tandem::detail {

/// Owns a file descriptor, or holds the -1 of a call that failed.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  /// Hands the descriptor to a caller that needs the result of closing it.
  int release() { return std::exchange(number_, -1); }

  /// Writes all of `bytes`, or returns false with errno set.
  bool write(std::int64_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const auto count = pwrite(number_, bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return false;
      bytes.remove_prefix(count);
      offset += count;
    }
    return true;
  }

 private:
  int number_;
};

/// What errno says.
inline std::string last_error() { return std::generic_category().message(errno); }

}  // namespace tandem::detail
