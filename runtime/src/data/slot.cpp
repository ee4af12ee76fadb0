#include "data/slot.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "device/device.h"

namespace tandem::detail {

Slot::Slot(WorldState& world, const std::vector<Field>& fields, std::int64_t rows) : world_(world) {
  const c10::InferenceMode ordinary_tensors(false);
  for (const auto& field : fields) {
    auto shape = field.shape;
    shape.insert(shape.begin(), rows);
    auto tensor = at::empty(shape, at::dtype(field.dtype).device(tensor_device(world)));
    if (world.device_kind() == DeviceKind::kCpu) {
      host_.push_back(tensor.zero_());
      continue;
    }
    const auto pinned = world.backend().allocate_pinned(std::max<std::size_t>(tensor.nbytes(), 1));
    host_.push_back(
        at::from_blob(pinned.get(), shape, [pinned](void*) {}, at::dtype(field.dtype)).zero_());
    device_.push_back(std::move(tensor));
  }
  if (device_.empty()) return;
  released_ = world.backend().make_event();
  copied_ = world.backend().make_event();
  release();  // libtorch's allocator may have handed out memory that queued kernels still use
}

bool Slot::is_held() const {
  return std::ranges::any_of(device_.empty() ? host_ : device_, [](const at::Tensor& tensor) {
    return tensor.storage().use_count() > 1;
  });
}

void Slot::release() {
  if (released_) released_->record(compute_stream(world_));
}

std::vector<at::Tensor> Slot::deliver(std::int64_t rows) {
  const c10::InferenceMode ordinary_tensors(false);
  std::vector<at::Tensor> batch;
  for (const auto& tensor : device_.empty() ? host_ : device_) {
    batch.push_back(tensor.narrow(0, 0, rows).variable_data());
  }
  if (device_.empty()) return batch;

  // The host runs ahead of the device, so the copy overlaps the work queued for earlier batches.
  auto& backend = world_.backend();
  released_->block(backend.copy_stream());
  for (std::size_t i = 0; i < batch.size(); ++i) {
    backend.copy(batch[i].data_ptr(), host_[i].const_data_ptr(), batch[i].nbytes(),
                 backend.copy_stream());
  }
  copied_->record(backend.copy_stream());
  copied_->block(compute_stream(world_));
  copied_once_ = true;
  return batch;
}

}  // namespace tandem::detail
