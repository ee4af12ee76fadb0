#pragma once

#include <fstream>
#include <string>

namespace tandem::test {

/// How many shared buffers this process has mapped, its own and other ranks'.
inline int mapped_windows() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:tandem-") != std::string::npos ? 1 : 0;
  return count;
}

}  // namespace tandem::test
