#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstdint>

namespace tandem::detail {

/// Calls `range(begin, end)` on libtorch's threads, with at least `grain` of the tasks for each.
/// at::parallel_for would be serial, as the library is not built with OpenMP.
template <typename Range>
void in_parallel_ranges(std::int64_t tasks, std::int64_t grain, Range range) {
  const auto run = [](std::int64_t begin, std::int64_t end, void* erased) {
    (*static_cast<Range*>(erased))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, tasks, grain, run, &range) == 0);
}

}  // namespace tandem::detail
