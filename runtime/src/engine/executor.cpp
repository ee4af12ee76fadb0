#include "engine/executor.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "device/device.h"
#include "device/memory_meter.h"
#include "engine/offloaded_update.h"

namespace tandem::detail {

Executor::Executor(WorldState& world, std::vector<Unit*> units, const Schedule& schedule,
                   Group group, const EngineOptions& options, const Fp8Scales& fp8_scales)
    : world_(world),
      units_(std::move(units)),
      group_(group),
      fp8_scales_(fp8_scales),
      options_(schedule.options()),
      gathers_in_place_(schedule.gathers_in_place()),
      registers_(world.device_kind() == DeviceKind::kCpu ? options.share_buffers
                                                         : options.register_buffers),
      events_(std::max({schedule.weight_buffers(), kGradientBuffers, kOffloadBuffers})),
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
  const auto memory = registers_ && !options_.single_rank && bytes > 0
                          ? world_.backend().communicator().allocate_registered(bytes, group_)
                          : nullptr;
  if (!memory) return at::zeros({length}, options);
  registered_bytes_ += bytes;
  const auto counted = MemoryMeter::count(options.device(), memory, bytes);
  return at::from_blob(memory.get(), {length}, [counted](void*) {}, options).zero_();
}

void Executor::allocate_gradient_buffers() {
  for (int buffer = 0; buffer < options_.gradient_buffers(); ++buffer) {
    if (gradients_[buffer].defined()) continue;
    std::int64_t length = 0;
    std::int64_t sent_length = 0;
    bool is_needed = false;
    for (Unit* unit : units_) {
      if ((unit == units_.back()) != (buffer == kRootBuffer)) continue;
      length = std::max(length, unit->gradients().buffer_length());
      sent_length = std::max(sent_length, unit->layout().sent_length);
      is_needed = is_needed || unit->gradients().trained() != Trained::kNone;
    }
    if (!is_needed) continue;
    gradients_[buffer] = allocate(length, at::kFloat);
    if (options_.packs) packed_[buffer] = allocate(sent_length, at::kBFloat16);
  }
}

void Executor::allocate_offload_buffers(std::int64_t bytes) {
  for (auto& buffer : offload_buffers_) {
    if (buffer.defined() && buffer.numel() >= bytes) continue;
    buffer.reset();
    buffer = at::empty({bytes}, at::dtype(at::kByte).device(tensor_device(world_)));
  }
}

std::int64_t Executor::offload_buffer_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& buffer : offload_buffers_) bytes += buffer.defined() ? buffer.numel() : 0;
  return bytes;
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
  return options_.binds_shards() ? units_[operation.unit]->resident_shard()
                                 : weights_[operation.buffer];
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

void Executor::run(const std::vector<Operation>& operations, OffloadedUpdate* update) {
  const at::NoGradGuard no_grad;
  auto& backend = world_.backend();
  const std::array<Stream, kLanes> streams = {compute(), backend.communication_stream(),
                                              backend.upload_stream(), backend.download_stream()};
  for (const auto& operation : operations) {
    if (observer_) observer_(operation);
    const Stream stream = streams[static_cast<int>(operation.lane)];
    recorder_.before(operation, operation.unit >= 0 ? units_[operation.unit]->name() : "", stream);
    run(operation, stream, update);
    recorder_.end(stream);
  }
}

void Executor::run(const Operation& operation, Stream stream, OffloadedUpdate* update) {
  using Kind = Operation::Kind;
  const auto event = [&]() -> Event& {
    return *events_[operation.buffer][static_cast<int>(operation.signal)];
  };
  const auto offloaded = [&]() -> const at::Tensor& { return offload_buffers_[operation.buffer]; };

  switch (operation.kind) {
    case Kind::kCast:
    case Kind::kGather:
    case Kind::kBind:
    case Kind::kUnbind:
    case Kind::kRefresh: run_on_weights(operation); break;
    case Kind::kOpen:
    case Kind::kClose:
    case Kind::kPack:
    case Kind::kReduce:
    case Kind::kReduceToShard:
    case Kind::kStore:
    case Kind::kAccumulate:
    case Kind::kSumReplicas:
    case Kind::kWiden:
    case Kind::kRoundSum: run_on_gradients(operation); break;
    case Kind::kUpload: update->upload(operation.unit, operation.chunk, offloaded(), stream); break;
    case Kind::kUpdateChunk: update->update(operation.unit, operation.chunk, offloaded()); break;
    case Kind::kDownload:
      update->download(operation.unit, operation.chunk, offloaded(), stream);
      break;
    case Kind::kUpdate: break;
    case Kind::kFindMaxima: fp8_scales_.find_maxima(); break;
    case Kind::kShareMaxima: fp8_scales_.share_maxima(world_); break;
    case Kind::kQuantize: fp8_scales_.quantize(); break;
    case Kind::kRecord: event().record(stream); break;
    case Kind::kWait: event().block(stream); break;
    // What it waits for follows collectives, and so other ranks.
    case Kind::kHostWait:
      world_.host().wait_in("the download of offloaded state", [&] { event().synchronize(); });
      break;
  }
}

void Executor::run_on_weights(const Operation& operation) {
  using Kind = Operation::Kind;
  Unit& unit = *units_[operation.unit];
  const auto weights = [&]() -> const at::Tensor& { return weights_of(operation); };

  switch (operation.kind) {
    case Kind::kCast:
      unit.cast(weights());
      if (options_.in_place && !operation.keeps_frozen) unit.copy_frozen(weights());
      break;
    case Kind::kGather:
      unit.gather(world_, weights(), gathers_in_place_);
      if (!operation.keeps_frozen) unit.gather_frozen(world_, weights(), options_.in_place);
      break;
    // Binding and unbinding reset the versions that would show a write by the program.
    case Kind::kBind:
      unit.check_parameters();
      unit.bind(weights());
      break;
    case Kind::kUnbind:
      unit.check_parameters();
      // The step checks the root's.
      if (&unit != units_.back()) unit.check_bound_weights(false);
      unit.unbind();
      break;
    case Kind::kRefresh: unit.refresh(); break;
    default: break;
  }
}

void Executor::run_on_gradients(const Operation& operation) {
  using Kind = Operation::Kind;
  Unit& unit = *units_[operation.unit];
  Gradients& gradients = unit.gradients();
  const std::string& label = unit.labels().reduce;
  const auto buffer = [&]() -> const at::Tensor& { return gradients_[operation.buffer]; };

  switch (operation.kind) {
    case Kind::kOpen:
      if (options_.opens_grad_shards()) {
        gradients.open_shard();
      } else {
        gradients.open(buffer());
      }
      break;
    case Kind::kClose: gradients.close(); break;
    case Kind::kPack: gradients.pack(buffer(), packed_[operation.buffer]); break;
    case Kind::kReduce:
    case Kind::kReduceToShard:
      if (options_.packs) {
        gradients.all_to_all(world_, label, packed_[operation.buffer], buffer());
      } else {
        gradients.reduce(world_, label, buffer(), operation.kind == Kind::kReduceToShard);
      }
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      if (options_.packs) {
        gradients.unpack(buffer(), operation.kind == Kind::kAccumulate);
      } else {
        gradients.store_reduced(buffer(), operation.kind == Kind::kAccumulate);
      }
      break;
    case Kind::kWiden: gradients.widen(buffer()); break;
    case Kind::kSumReplicas:
      if (options_.rounds_gradients) {
        gradients.sum_replicas(world_, label, buffer());
      } else {
        gradients.sum_replicas(world_, label);
      }
      break;
    case Kind::kRoundSum: gradients.round_sum(buffer()); break;
    default: break;
  }
}

}  // namespace tandem::detail
