#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/world.h"

// For a trainer's own figures, on a GPU that must not run out of work while they are taken.
namespace tandem {

/// The moment at which this rank's device finishes the work that has been queued so far, on
/// libtorch's current stream. On the CPU that is now. Local.
class Timestamp {
 public:
  /// Does not wait.
  explicit Timestamp(World& world);

  /// Waits until the device has reached both, and for no later work.
  double seconds_since(const Timestamp& earlier) const;

 private:
  std::function<std::chrono::steady_clock::time_point()> time_;
};

/// The largest of each value over the ranks, or NaN if one has that. Unlike `all_reduce` it goes
/// from host to host, and waits for no device. All ranks call it, with equally many values.
std::vector<double> max_over_ranks(World& world, std::vector<double> values);

/// Tensors of one element, each with a name.
using NamedValues = std::vector<std::pair<std::string, at::Tensor>>;

/// What `sum_metrics` returns, the same on all ranks.
class MetricSums {
 public:
  /// Local. On a GPU it waits for the sums, and for no later work.
  double operator[](std::string_view name) const;

 private:
  friend MetricSums sum_metrics(World& world, const NamedValues& values);
  MetricSums() = default;

  std::vector<std::string> names_;
  at::Tensor on_host_;
  std::function<void()> wait_;
};

/// Sums each value over the ranks, in double precision and in one collective, without waiting for
/// a GPU. The values may be on any device. All ranks call it, with the same names in the same
/// order.
MetricSums sum_metrics(World& world, const NamedValues& values);

}  // namespace tandem
