#include "engine/executor.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "device/device.h"
#include "device/memory_meter.h"

namespace tandem::detail {

Executor::Executor(WorldState& world, std::vector<Unit*> units, const Schedule& schedule,
                   Group group, const EngineOptions& options)
    : world_(world),
      units_(std::move(units)),
      group_(group),
      compute_dtype_(options.compute_dtype),
      packs_(schedule.options().packs),
      gathers_in_place_(schedule.gathers_in_place()),
      gathers_frozen_in_place_(schedule.options().in_place),
      registers_(world.device_kind() == DeviceKind::kCpu ? options.share_buffers
                                                         : options.register_buffers),
      single_rank_(schedule.options().single_rank),
      binds_shards_(schedule.options().binds_shards()),
      events_(std::max(schedule.weight_buffers(), kGradientBuffers)),
      recorder_(world),
      compute_(compute_stream(world)),
      stream_switch_(world.backend().make_event()) {
  for (int buffer = 0; buffer < schedule.weight_buffers(); ++buffer) {
    std::int64_t bytes = 0;
    for (const Unit* unit : units_) {
      if (schedule.may_use(unit->index(), buffer)) bytes = std::max(bytes, unit->buffer_bytes());
    }
    weights_.push_back(allocate(bytes, at::kByte));
  }
  for (auto& events : events_)
    std::ranges::generate(events, [&] { return world.backend().make_event(); });
}

at::Tensor Executor::allocate(std::int64_t length, at::ScalarType dtype) {
  const auto options = at::dtype(dtype).device(tensor_device(world_));
  const auto bytes = length * static_cast<std::int64_t>(c10::elementSize(dtype));
  const auto memory = registers_ && !single_rank_ && bytes > 0
                          ? world_.backend().communicator().allocate_registered(bytes, group_)
                          : nullptr;
  if (!memory) return at::zeros({length}, options);
  registered_bytes_ += bytes;
  const auto counted = MemoryMeter::count(options.device(), memory, bytes);
  return at::from_blob(memory.get(), {length}, [counted](void*) {}, options).zero_();
}

void Executor::allocate_gradient_buffers() {
  if (single_rank_) return;
  for (int buffer = 0; buffer < kGradientBuffers; ++buffer) {
    if (gradients_[buffer].defined()) continue;
    std::int64_t length = 0;
    bool is_needed = false;
    for (Unit* unit : units_) {
      if ((unit == units_.back()) != (buffer == kRootBuffer)) continue;
      length = std::max(length, unit->layout().length);
      is_needed = is_needed || unit->gradients().trained() != Trained::kNone;
    }
    if (!is_needed) continue;
    gradients_[buffer] = allocate(length, at::kFloat);
    if (packs_) packed_[buffer] = allocate(length, at::kBFloat16);
  }
}

std::int64_t Executor::buffer_bytes(bool of_root) const {
  std::int64_t bytes = 0;
  for (const at::TensorList buffers :
       {at::TensorList(weights_), at::TensorList(gradients_), at::TensorList(packed_)}) {
    for (const auto& buffer : of_root ? buffers.slice(0, 1) : buffers.slice(1))
      bytes += buffer.defined() ? static_cast<std::int64_t>(buffer.nbytes()) : 0;
  }
  return bytes;
}

const at::Tensor& Executor::weights_of(const Operation& operation) const {
  return binds_shards_ ? units_[operation.unit]->shard() : weights_[operation.buffer];
}

Stream Executor::compute() {
  const Stream current = compute_stream(world_);
  if (current.handle != compute_.handle) {
    stream_switch_->record(compute_);
    stream_switch_->block(current);
    compute_ = current;
  }
  return current;
}

void Executor::run(const std::vector<Operation>& operations) {
  const at::NoGradGuard no_grad;
  const std::array streams = {compute(), world_.backend().communication_stream()};
  for (const auto& operation : operations) {
    if (observer_) observer_(operation);
    const Stream stream = streams[static_cast<int>(operation.lane)];
    recorder_.before(operation, operation.unit >= 0 ? units_[operation.unit]->name() : "", stream);
    run(operation, stream);
    recorder_.end(stream);
  }
}

void Executor::run(const Operation& operation, Stream stream) {
  using Kind = Operation::Kind;
  const auto event = [&]() -> Event& {
    return *events_[operation.buffer][static_cast<int>(operation.signal)];
  };
  const auto unit = [&]() -> Unit& { return *units_[operation.unit]; };
  const auto weights = [&]() -> const at::Tensor& { return weights_of(operation); };
  const auto gradients = [&]() -> const at::Tensor& { return gradients_[operation.buffer]; };

  switch (operation.kind) {
    case Kind::kCast:
      unit().cast(weights(), compute_dtype_);
      if (gathers_frozen_in_place_ && !operation.keeps_frozen) unit().copy_frozen(weights());
      break;
    case Kind::kGather:
      unit().gather(world_, weights(), gathers_in_place_);
      if (!operation.keeps_frozen)
        unit().gather_frozen(world_, weights(), gathers_frozen_in_place_);
      break;
    // Binding and unbinding reset the versions that would show a write by the program.
    case Kind::kBind:
      unit().check_parameters();
      unit().bind(weights());
      break;
    case Kind::kUnbind:
      unit().check_parameters();
      // The step checks the root's.
      if (&unit() != units_.back()) unit().check_bound_weights(false);
      unit().unbind();
      break;
    case Kind::kOpen:
      if (single_rank_) {
        unit().gradients().open_shard();
      } else {
        unit().gradients().open(gradients());
      }
      break;
    case Kind::kClose: unit().gradients().close(); break;
    case Kind::kPack: unit().gradients().pack(gradients(), packed_[operation.buffer]); break;
    case Kind::kReduce:
    case Kind::kReduceToShard:
      if (packs_) {
        unit().gradients().all_to_all(world_, unit().labels().reduce, packed_[operation.buffer],
                                      gradients());
      } else {
        unit().gradients().reduce(world_, unit().labels().reduce, gradients(),
                                  operation.kind == Kind::kReduceToShard);
      }
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      if (packs_) {
        unit().gradients().unpack(gradients(), operation.kind == Kind::kAccumulate);
      } else {
        unit().gradients().store_reduced(gradients(), operation.kind == Kind::kAccumulate);
      }
      break;
    case Kind::kSumReplicas: unit().gradients().sum_replicas(world_, unit().labels().reduce); break;
    case Kind::kUpdate: break;
    case Kind::kRecord: event().record(stream); break;
    case Kind::kWait: event().block(stream); break;
  }
}

}  // namespace tandem::detail
