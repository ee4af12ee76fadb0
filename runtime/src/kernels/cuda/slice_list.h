#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cuda/launch.h"

namespace tandem::detail::kernels::gpu {

/// These bytes on the device, for its current stream. It never waits for the device.
at::Tensor kept_table(std::span<const std::byte> bytes, c10::Device device);

/// The slices of a launch that has a block for each chunk. It must outlive the call that launches.
template <typename Entry>
class ListedSlices {
 public:
  ListedSlices(std::vector<Entry> entries, c10::Device device) {
    for (auto& entry : entries) {
      entry.first_chunk = chunks_;
      chunks_ += divide_up(entry.count, cuda::kChunk);
    }
    list_.count = std::ssize(entries);
    if (list_.count <= cuda::kFewSlices) {
      std::ranges::copy(entries, list_.few);
    } else {
      table_ = kept_table(std::as_bytes(std::span(entries)), device);
      list_.table = address<Entry>(table_);
    }
  }

  const cuda::SliceList<Entry>& list() const { return list_; }
  Index chunks() const { return chunks_; }
  Grid grid() const { return {chunks_, 1, kUsualThreads}; }

 private:
  cuda::SliceList<Entry> list_{};
  Index chunks_ = 0;
  at::Tensor table_;
};

}  // namespace tandem::detail::kernels::gpu
