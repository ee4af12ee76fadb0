#include "checkpoint/snapshot.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "checkpoint/staging.h"
#include "checkpoint/tensors.h"
#include "device/device.h"
#include "engine/state_dict.h"

namespace tandem::detail {

void Snapshot::add_slice(const std::string& name, const at::Tensor& slice, const NamedSlice& like) {
  auto& listed = manifest_.tensors[name] = {spec_of(name, slice.scalar_type(), like.shape)};
  if (slice.numel() == 0 || !like.is_first_replica) return;
  listed.ranges.push_back({world_.rank(), like.begin, like.begin + slice.numel()});
  tensors_.emplace_back(spec_of(name, slice.scalar_type(), {slice.numel()}), slice);
}

void Snapshot::add_own(const std::string& name, const at::Tensor& tensor) {
  const auto spec = spec_of(name, tensor.scalar_type(), tensor.sizes());
  manifest_.tensors[name] = {spec, true};
  tensors_.emplace_back(spec, tensor);
}

std::vector<std::string> Snapshot::describe() const {
  std::vector<std::string> lines = {concat("step ", manifest_.step)};
  for (const auto& [name, kind] : manifest_.entries) lines.push_back(concat(kind, " '", name, "'"));
  for (const auto& [name, text] : manifest_.values)
    lines.push_back(concat("'", name, "' at ", text));
  for (const auto& [name, tensor] : manifest_.tensors) {
    if (tensor.per_rank) lines.push_back(concat("tensor '", name, "'"));
  }
  return lines;
}

Part Snapshot::take(const std::shared_ptr<Staging>& staging) && {
  std::ranges::stable_sort(tensors_, std::greater(),
                           [](const auto& item) { return item.first.width(); });
  std::vector<TensorSpec> specs;
  std::int64_t bytes = 0;
  for (const auto& [spec, tensor] : tensors_) bytes += specs.emplace_back(spec).bytes();
  auto header = safetensors_header(specs);
  const auto blocks = staging->reserve(bytes);

  // With the widest dtypes first, no element straddles two blocks.
  auto next = blocks.begin();
  std::span<char> room;
  for (const auto& [spec, tensor] : tensors_) {
    const auto flat = tensor.detach().reshape(-1);
    for (std::int64_t done = 0; done < flat.numel();) {
      if (room.empty()) room = *next++;
      const auto count = std::min(flat.numel() - done, std::ssize(room) / spec.width());
      at::from_blob(room.data(), {count}, flat.scalar_type())
          .copy_(flat.narrow(0, done, count), /*non_blocking=*/true);
      room = room.subspan(count * spec.width());
      done += count;
    }
  }
  Part part{.manifest = std::move(manifest_),
            .header = std::move(header),
            .memory = staging,
            .copied = world_.backend().make_event()};
  for (const auto block : blocks) part.data.emplace_back(block.data(), block.size());
  part.copied->record(compute_stream(world_));
  return part;
}

}  // namespace tandem::detail
