#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace tandem::detail {

/// XXH3 of 64 bits, in the digits that `xxhsum -H3` prints.
class Checksum {
 public:
  Checksum();
  ~Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;

  Checksum& add(std::string_view bytes);
  std::string digits() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tandem::detail
