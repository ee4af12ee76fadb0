#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "tandem/batch.h"
#include "tandem/dataset.h"
#include "world_state.h"

namespace tandem::detail {

/// The memory of one micro-batch, a tensor for each field. On a GPU it is there twice, pinned on
/// the host and on the device, and events order the filling, the copy and the use.
class Slot {
 public:
  /// Unless it `delivers_whole_rows`, `host()` is ordinary memory, and a GPU has room only for what
  /// is delivered.
  Slot(WorldState& world, const std::vector<Field>& fields, std::int64_t rows,
       bool delivers_whole_rows);

  /// Whether the user still has a tensor from `deliver`.
  bool is_held() const;
  /// Notes that all work on the last delivery has been queued.
  void release();
  /// Whether the host's tensors may be written. Any thread may ask.
  bool is_writable() const { return !copied_once_ || copied_->reached(); }
  const std::vector<at::Tensor>& host() const { return host_; }
  /// Moves a batch that was made from `host()` to the device, ready for the compute stream.
  void deliver(Batch& batch);

 private:
  struct Mirror {
    at::Tensor host;
    at::Tensor device;
  };

  Mirror make_mirror(at::IntArrayRef shape, at::ScalarType dtype) const;
  /// The mirror whose host side starts with `tensor`. One that a collate function has made is
  /// copied to mirror `spare`, and `spare` moves on.
  Mirror stage(const at::Tensor& tensor, std::size_t& spare);

  WorldState& world_;
  std::vector<at::Tensor> host_;
  std::vector<Mirror> mirrors_;  // of `host_`, then the spare ones; empty on the CPU
  std::size_t first_spare_ = 0;
  std::unique_ptr<Event> released_;  // null on the CPU
  std::unique_ptr<Event> copied_;
  bool copied_once_ = false;
};

}  // namespace tandem::detail
