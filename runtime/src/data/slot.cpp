#include "data/slot.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "device/device.h"

namespace tandem::detail {

Slot::Slot(WorldState& world, const std::vector<Field>& fields, std::int64_t rows,
           bool delivers_whole_rows)
    : world_(world) {
  const bool on_cpu = world.device_kind() == DeviceKind::kCpu;
  const c10::InferenceMode ordinary_tensors(false);
  for (const auto& field : fields) {
    auto shape = field.shape;
    shape.insert(shape.begin(), rows);
    host_.push_back(on_cpu || !delivers_whole_rows
                        ? at::zeros(shape, field.dtype)
                        : mirrors_.emplace_back(make_mirror(shape, field.dtype)).host);
  }
  if (on_cpu) return;
  first_spare_ = mirrors_.size();
  released_ = world.backend().make_event();
  copied_ = world.backend().make_event();
  release();  // libtorch's allocator may have handed out memory that queued kernels still use
}

Slot::Mirror Slot::make_mirror(at::IntArrayRef shape, at::ScalarType dtype) const {
  auto device = at::empty(shape, at::dtype(dtype).device(tensor_device(world_)));
  const auto pinned = world_.backend().allocate_pinned(std::max<std::size_t>(device.nbytes(), 1));
  return {at::from_blob(pinned.get(), shape, [pinned](void*) {}, at::dtype(dtype)).zero_(), device};
}

bool Slot::is_held() const {
  const auto is_shared = [](const at::Tensor& tensor) { return tensor.storage().use_count() > 1; };
  return std::ranges::any_of(host_, is_shared) ||
         std::ranges::any_of(mirrors_, is_shared, &Mirror::device);
}

void Slot::release() {
  if (released_) released_->record(compute_stream(world_));
}

Slot::Mirror Slot::stage(const at::Tensor& tensor, std::size_t& spare) {
  for (std::size_t i = 0; i < first_spare_; ++i) {
    if (tensor.is_alias_of(host_[i]) && tensor.storage_offset() == 0 && tensor.is_contiguous() &&
        tensor.dtype() == host_[i].dtype()) {
      return mirrors_[i];
    }
  }
  auto& mirror = spare < mirrors_.size() ? mirrors_[spare] : mirrors_.emplace_back();
  ++spare;
  if (!mirror.host.defined() || mirror.host.dtype() != tensor.dtype() ||
      mirror.host.numel() < tensor.numel()) {
    // With room to grow, since pinning memory is slow.
    mirror = make_mirror({tensor.numel() + (tensor.numel() / 2)}, tensor.scalar_type());
    release();
  }
  mirror.host.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor.detach());
  return mirror;
}

void Slot::deliver(Batch& batch) {
  if (!released_) return;
  const c10::InferenceMode ordinary_tensors(false);
  std::vector<at::Tensor*> tensors = {&batch.weights_};
  for (auto& entry : batch.entries_) {
    tensors.push_back(&entry.tensor);
    if (entry.lengths.defined()) tensors.push_back(&entry.lengths);
  }
  std::vector<Mirror> staged;
  staged.reserve(tensors.size());
  auto spare = first_spare_;
  for (const auto* tensor : tensors) staged.push_back(stage(*tensor, spare));

  // The host runs ahead of the device, so the copy overlaps the work queued for earlier batches.
  auto& backend = world_.backend();
  released_->block(backend.copy_stream());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto& tensor = *tensors[i];
    const auto start = staged[i].device.view(-1).narrow(0, 0, tensor.numel());
    tensor = start.view(tensor.sizes()).variable_data();
    if (tensor.numel() == 0) continue;
    backend.copy(tensor.data_ptr(), staged[i].host.const_data_ptr(), tensor.nbytes(),
                 backend.copy_stream());
  }
  copied_->record(backend.copy_stream());
  copied_->block(compute_stream(world_));
  copied_once_ = true;
}

}  // namespace tandem::detail
