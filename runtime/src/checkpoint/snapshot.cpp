#include "checkpoint/snapshot.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>

#include "checkpoint/staging.h"
#include "checkpoint/tensors.h"
#include "device/device.h"
#include "device/host_memory.h"
#include "engine/state_dict.h"
#include "tandem/disk_call.h"

namespace tandem::detail {
namespace {

bool is_on_host(const at::Tensor& tensor) {
  return is_offloaded(tensor) || (tensor.is_cpu() && !is_gpu(tensor.device()));
}

/// Gives `sink` the bytes of `flat`, which is contiguous. Those on a device go through `block`.
void read_tensor(const at::Tensor& flat, std::span<char> block, const ByteSink& sink) {
  if (is_on_host(flat)) {
    sink({static_cast<const char*>(flat.const_data_ptr()), flat.nbytes()});
    return;
  }
  const auto most = std::ssize(block) / flat.element_size();
  for (std::int64_t done = 0; done < flat.numel(); done += most) {
    const auto piece = flat.slice(0, done, done + most);
    {
      // The writer has paused the timeout, but a device that is stuck must still end the job.
      static const std::filesystem::path kDevice = "the GPU's memory";
      const DiskCall call("read", kDevice);
      at::from_blob(block.data(), {piece.numel()}, flat.scalar_type()).copy_(piece);
    }
    sink({block.data(), piece.nbytes()});
  }
}

/// Neighbours in memory become one piece, and so one write.
void append_piece(std::vector<std::string_view>& pieces, std::string_view piece) {
  if (pieces.empty() || std::to_address(pieces.back().end()) != piece.data())
    return pieces.push_back(piece);
  pieces.back() = {pieces.back().data(), pieces.back().size() + piece.size()};
}

ByteSource read_without_snapshot(const std::vector<std::pair<TensorSpec, at::Tensor>>& tensors,
                                 Staging& staging) {
  std::vector<at::Tensor> flats;
  flats.reserve(tensors.size());
  for (const auto& [spec, tensor] : tensors)
    flats.push_back(tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1));
  const auto block =
      std::ranges::all_of(flats, is_on_host) ? std::span<char>() : staging.transfer_block();
  return [flats, block](const ByteSink& sink) {
    for (const auto& flat : flats) read_tensor(flat, block, sink);
  };
}

}  // namespace

bool is_written_in_place(const at::Tensor& tensor) {
  return is_offloaded(tensor) && tensor.is_contiguous();
}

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
  for (const auto& [spec, tensor] : tensors_) {
    specs.push_back(spec);
    if (!is_written_in_place(tensor)) bytes += spec.bytes();
  }
  const auto offloaded = std::make_shared<std::vector<at::Tensor>>();
  Part part{.manifest = std::move(manifest_),
            .header = safetensors_header(specs),
            .memory = staging,
            .copied = world_.backend().make_event(),
            .offloaded = offloaded};
  const auto blocks = staging->reserve(bytes);
  if (!blocks) {
    part.live = read_without_snapshot(tensors_, *staging);
    part.copied->record(compute_stream(world_));
    return part;
  }

  // With the widest dtypes first, no element straddles two blocks.
  auto next = blocks->begin();
  std::span<char> room;
  for (const auto& [spec, tensor] : tensors_) {
    if (is_written_in_place(tensor)) {
      part.data.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), spec.bytes());
      offloaded->push_back(tensor);
      continue;
    }
    const auto flat = tensor.detach().reshape(-1);
    for (std::int64_t done = 0; done < flat.numel();) {
      if (room.empty()) room = *next++;
      const auto count = std::min(flat.numel() - done, std::ssize(room) / spec.width());
      at::from_blob(room.data(), {count}, flat.scalar_type())
          .copy_(flat.narrow(0, done, count), /*non_blocking=*/true);
      append_piece(part.data, {room.data(), static_cast<std::size_t>(count * spec.width())});
      room = room.subspan(count * spec.width());
      done += count;
    }
  }
  if (!offloaded->empty()) part.hold = HostMemory::of(world_).hold_for_reading();
  part.copied->record(compute_stream(world_));
  return part;
}

}  // namespace tandem::detail
