#pragma once

#include <torch/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <stdexcept>

#include "support/job.h"
#include "support/net.h"
#include "tandem/dataset.h"

namespace tandem::test {

/// Samples that say which they are. Reading the one numbered `bad` throws.
class Numbers final : public Dataset {
 public:
  explicit Numbers(std::int64_t size, std::int64_t bad = -1) : size_(size), bad_(bad) {}

  static Tensor row(std::int64_t index) { return (torch::arange(kWidth) * (index + 1)).sin(); }
  int reads() const { return *reads_; }

  std::int64_t size() const override { return size_; }
  std::vector<Field> fields() const override {
    return {{"id", {}, torch::kLong}, {"row", {kWidth}}, {"seed", {}, torch::kLong}};
  }
  void read(std::int64_t index, const Sample& sample) const override {
    if (index == bad_) on_bad_sample();
    host_writes(sample["id"].const_data_ptr(), sample["id"].nbytes(), "a loader's worker");
    sample["id"].fill_(index);
    sample["row"].copy_(row(index));
    sample["seed"].fill_(static_cast<std::int64_t>(sample.seed()));
    ++*reads_;
  }

  std::function<void()> on_bad_sample = [] { throw std::runtime_error("a bad sample"); };

 private:
  std::int64_t size_;
  std::int64_t bad_;
  std::shared_ptr<std::atomic<int>> reads_ = std::make_shared<std::atomic<int>>();
};

/// Tells the CUDA doubles that compute reads `tensor` now.
inline Tensor read_on_device(const Tensor& tensor) {
  compute_touches(tensor.const_data_ptr(), tensor.nbytes(), false, "a use of a batch");
  return tensor;
}

}  // namespace tandem::test
