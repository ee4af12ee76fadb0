#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/writer.h"

namespace tandem::detail {

struct NamedSlice;
class Staging;

/// Whether a save reads `tensor` where it is, and so needs no memory for a copy.
bool is_written_in_place(const at::Tensor& tensor);

/// Collects this rank's share of a checkpoint.
class Snapshot {
 public:
  Snapshot(WorldState& world, Manifest manifest) : world_(world), manifest_(std::move(manifest)) {}

  /// This rank's part of a tensor that is sharded like `like`. It may be empty.
  void add_slice(const std::string& name, const at::Tensor& slice, const NamedSlice& like);
  /// A tensor of which each rank has its own.
  void add_own(const std::string& name, const at::Tensor& tensor);
  /// Text that is the same on all ranks.
  void add_value(const std::string& name, const std::string& text) {
    manifest_.values[name] = text;
  }

  /// All that the ranks must agree on, a line for each thing.
  std::vector<std::string> describe() const;
  /// Queues the copies on the compute stream, ahead of whatever changes the tensors next. Offloaded
  /// tensors are not copied: the part keeps them from changing instead. Without room for the
  /// copies, the part reads the tensors themselves.
  Part take(const std::shared_ptr<Staging>& staging) &&;

 private:
  WorldState& world_;
  Manifest manifest_;
  std::vector<std::pair<TensorSpec, at::Tensor>> tensors_;
};

}  // namespace tandem::detail
