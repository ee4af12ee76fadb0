#include "engine/executor.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "device/device.h"

namespace tandem::detail {

Executor::Executor(WorldState& world, std::vector<Unit*> units, at::ScalarType compute_dtype)
    : world_(world),
      units_(std::move(units)),
      compute_dtype_(compute_dtype),
      compute_(compute_stream(world)),
      hand_over_(world.backend().make_event()) {
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    weights_[buffer] = at::zeros({largest(buffer, &Layout::bytes)},
                                 at::dtype(at::kByte).device(tensor_device(world)));
    for (auto& events : events_) events[buffer] = world.backend().make_event();
  }
}

std::int64_t Executor::largest(int buffer, std::int64_t Layout::* size) const {
  std::int64_t most = 0;
  for (const Unit* unit : units_) {
    if ((unit == units_.back()) == (buffer == kRootBuffer))
      most = std::max(most, unit->layout().*size);
  }
  return most;
}

void Executor::allocate_gradient_buffers() {
  for (Unit* unit : units_) {
    if (unit->gradients().trained() == Trained::kNone) continue;
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      if (gradients_[buffer].defined() || (unit == units_.back()) != (buffer == kRootBuffer))
        continue;
      gradients_[buffer] = at::zeros({largest(buffer, &Layout::length)}, unit->shard().options());
    }
  }
}

Stream Executor::compute() {
  const Stream current = compute_stream(world_);
  if (current.handle != compute_.handle) {
    hand_over_->record(compute_);
    hand_over_->block(current);
    compute_ = current;
  }
  return current;
}

void Executor::run(const std::vector<Operation>& operations) {
  const at::NoGradGuard no_grad;
  const std::array streams = {compute(), world_.backend().communication_stream()};
  for (const auto& operation : operations) {
    if (observer_) observer_(operation);
    run(operation, streams[static_cast<int>(operation.lane)]);
  }
}

void Executor::run(const Operation& operation, Stream stream) {
  using Kind = Operation::Kind;
  const auto event = [&]() -> Event& {
    return *events_[static_cast<int>(operation.signal)][operation.buffer];
  };
  const auto unit = [&]() -> Unit& { return *units_[operation.unit]; };
  const auto weights = [&]() -> const at::Tensor& { return weights_[operation.buffer]; };
  const auto gradients = [&]() -> const at::Tensor& { return gradients_[operation.buffer]; };

  switch (operation.kind) {
    case Kind::kCast: unit().cast(weights(), compute_dtype_); break;
    case Kind::kGather: unit().gather(world_, weights(), compute_dtype_ != at::kFloat); break;
    // Binding and unbinding would wipe out the traces of a foreign write.
    case Kind::kBind:
      unit().check_parameters();
      unit().binding().bind(weights());
      break;
    case Kind::kUnbind:
      unit().check_parameters();
      unit().binding().unbind();
      break;
    case Kind::kOpen: unit().gradients().open(gradients()); break;
    case Kind::kClose: unit().gradients().close(); break;
    case Kind::kReduce:
    case Kind::kReduceHome:
      unit().gradients().reduce(world_, unit().labels().reduce, gradients(),
                                operation.kind == Kind::kReduceHome);
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      unit().gradients().bring_home(gradients(), operation.kind == Kind::kAccumulate);
      break;
    case Kind::kUpdate: break;
    case Kind::kRecord: event().record(stream); break;
    case Kind::kWait: event().block(stream); break;
  }
}

}  // namespace tandem::detail
