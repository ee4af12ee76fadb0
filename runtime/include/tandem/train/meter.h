#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "tandem/train/report.h"
#include "tandem/world.h"

namespace tandem::train {

/// Adds up metrics over micro-batches and ranks, on the device and without waiting for it. Tensors
/// have one element, and may be on any device.
class Meter {
 public:
  explicit Meter(World& world) : world_(world) {}

  /// Adds to a metric that is (the sum of sums) / (the sum of weights). Local.
  void add_mean(const std::string& key, const at::Tensor& sum, const at::Tensor& weight);
  /// Adds to a metric that is a whole number. Local.
  void add_count(const std::string& key, const at::Tensor& count);

  /// Sums over the ranks what was added since the last call. The result gives the metrics, in the
  /// order in which they were first added; calling it is local, and waits for the device. All ranks
  /// call it, and have added the same keys. With none, it does not communicate.
  std::function<Metrics()> take();

 private:
  struct Total {
    std::string key;
    at::Tensor sum;
    /// Undefined for a count.
    at::Tensor weight;
  };

  void add(const std::string& key, const at::Tensor& sum, const at::Tensor* weight);

  World& world_;
  std::vector<Total> totals_;
};

}  // namespace tandem::train
