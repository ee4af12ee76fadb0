#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tandem::cli {

struct KernelsRequest {
  /// Such as "sm_90". If there are any, the kernels are only compiled.
  std::vector<std::string> architectures;
  /// The rows of what is timed.
  std::int64_t tokens = 8192;
};

/// `tandem kernels`. Returns 1 if a kernel does not compile or fails its check, and else 0.
int examine_kernels(const KernelsRequest& request);

}  // namespace tandem::cli
