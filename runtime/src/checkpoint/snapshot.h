#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/writer.h"

namespace tandem::detail {

class EngineState;
class Staging;

/// Collects this rank's share of a checkpoint.
class Snapshot {
 public:
  Snapshot(WorldState& world, Manifest manifest) : world_(world), manifest_(std::move(manifest)) {}

  /// `slice` holds the elements from `begin` on of a tensor of `shape`. It may be empty. Of the
  /// ranks that `engine` gives the same slice, the first writes it.
  void add_slice(const EngineState& engine, const std::string& name, const at::Tensor& slice,
                 at::IntArrayRef shape, std::int64_t begin);
  /// A tensor of which each rank has its own.
  void add_own(const std::string& name, const at::Tensor& tensor);
  /// Text that is the same on all ranks.
  void add_value(const std::string& name, const std::string& text) {
    manifest_.values[name] = text;
  }

  /// All that the ranks must agree on, a line for each thing.
  std::vector<std::string> describe() const;
  /// Queues the copies on the compute stream, ahead of whatever changes the tensors next.
  Part take(const std::shared_ptr<Staging>& staging) &&;

 private:
  WorldState& world_;
  Manifest manifest_;
  std::vector<std::pair<TensorSpec, at::Tensor>> tensors_;
};

}  // namespace tandem::detail
