#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "tandem/dataset.h"
#include "world_state.h"

namespace tandem::detail {

/// The memory of one micro-batch, a tensor for each field. On a GPU it is there twice, pinned on
/// the host and on the device, and events order the filling, the copy and the use.
class Slot {
 public:
  Slot(WorldState& world, const std::vector<Field>& fields, std::int64_t rows);

  /// Whether the user still has a tensor from `deliver`.
  bool is_held() const;
  /// Notes that all work on the last delivery has been queued.
  void release();
  /// Whether the host's tensors may be written. Any thread may ask.
  bool is_writable() const { return !copied_once_ || copied_->reached(); }
  const std::vector<at::Tensor>& host() const { return host_; }
  /// The first `rows` of each field, on the device and ready for the compute stream.
  std::vector<at::Tensor> deliver(std::int64_t rows);

 private:
  WorldState& world_;
  std::vector<at::Tensor> host_;
  std::vector<at::Tensor> device_;  // empty on the CPU
  std::unique_ptr<Event> released_;
  std::unique_ptr<Event> copied_;
  bool copied_once_ = false;
};

}  // namespace tandem::detail
