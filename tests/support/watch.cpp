#include "support/watch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>

#include "engine/engine_state.h"
#include "support/job.h"

namespace tandem::test {
namespace {

using Kind = detail::Operation::Kind;

void touch(const at::Tensor& tensor, bool writes, const char* what) {
  if (tensor.defined()) compute_touches(tensor.const_data_ptr(), tensor.nbytes(), writes, what);
}

// Fills with NaN all of a gradient shard that this step has not written.
void poison_stale_gradients(detail::Unit& unit) {
  if (std::ranges::none_of(unit.parameters(), &detail::Parameter::used))
    unit.gradients().grad_shard().fill_(NAN);
  for (const auto& parameter : unit.parameters()) {
    if (parameter.trained && !parameter.used) parameter.slice_gradient.fill_(NAN);
  }
}

}  // namespace

Watch::Watch(Engine& engine) : engine_(engine) {
  engine.state().passes().executor().observe(
      [this](const Operation& operation) { observe(operation); });
}

Watch::~Watch() { engine_.state().passes().executor().observe({}); }

std::vector<Watch::Operation> Watch::seen(Kind kind) const {
  auto some = seen_;
  std::erase_if(some, [&](const Operation& each) {
    return each.kind != kind || each.buffer == detail::kRootBuffer;
  });
  return some;
}

void Watch::pause(detail::Lane lane, int microseconds) const {
  auto& backend = engine_.state().world().backend();
  const std::array<detail::Stream, detail::kLanes> streams = {
      engine_.state().passes().executor().compute(), backend.communication_stream(),
      backend.upload_stream(), backend.download_stream()};
  backend.call(streams.at(static_cast<int>(lane)),
               [=] { std::this_thread::sleep_for(std::chrono::microseconds(microseconds)); });
}

void Watch::observe(const Operation& operation) {
  const bool follows_chunk = !seen_.empty() && seen_.back().kind == Kind::kUpdateChunk;
  seen_.push_back(operation);
  if (before) before(operation);
  auto& executor = engine_.state().passes().executor();
  const auto& model = engine_.state().model();
  const auto& options = engine_.state().passes().schedule_options();
  const auto grad_shard = [&] { return executor.unit(operation.unit).gradients().grad_shard(); };
  const auto resident_shard = [&] { return executor.unit(operation.unit).resident_shard(); };
  const auto weights = [&] { return executor.weights_of(operation); };
  const auto gradients = [&] {
    return options.opens_grad_shards() ? grad_shard() : executor.gradient_buffer(operation.buffer);
  };
  const auto before_frozen = [&] {
    if (model.frozen_parameters().empty()) return weights();
    return weights().slice(0, 0, frozen_starts_[operation.buffer]);
  };

  switch (operation.kind) {
    case Kind::kRecord:
      if (operation.signal == detail::Signal::kFree && !options.casts && !options.in_place)
        before_frozen().fill_(0xff);
      // An offloaded update begins. Its buffers may have been compute's memory until now.
      if (operation.signal == detail::Signal::kUpdated && !follows_chunk) {
        for (int buffer = 0; buffer < detail::kOffloadBuffers; ++buffer)
          touch(executor.offload_buffer(buffer).fill_(0xff), true, "the memory's earlier use");
      }
      break;
    case Kind::kCast:
      touch((operation.keeps_frozen ? before_frozen() : weights()).fill_(0xff), true, "a cast");
      break;
    case Kind::kGather: {
      auto& unit = executor.unit(operation.unit);
      frozen_starts_[operation.buffer] = unit.buffer_bytes() - unit.frozen().buffer_bytes();
      break;
    }
    case Kind::kBind:
    case Kind::kUnbind: touch(weights(), false, "a unit's use of its weights"); break;
    case Kind::kOpen:
      if (options.opens_grad_shards()) {
        poison_stale_gradients(executor.unit(operation.unit));
      } else {
        gradients().fill_(NAN);
      }
      [[fallthrough]];
    case Kind::kClose: touch(gradients(), true, "backward's writes"); break;
    case Kind::kPack:
      touch(gradients(), false, "packing's source");
      touch(executor.packed_buffer(operation.buffer).fill_(NAN), true, "packing");
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      touch(gradients(), false, "an accumulation's source");
      touch(grad_shard(), true, "an accumulation");
      break;
    case Kind::kWiden:
      touch(grad_shard(), false, "widening's source");
      touch(gradients().fill_(NAN), true, "widening");
      break;
    case Kind::kRoundSum:
      touch(gradients(), false, "a sum that is rounded");
      touch(grad_shard().fill_(NAN), true, "the rounding of a sum");
      break;
    case Kind::kUpdateChunk:
      touch(executor.offload_buffer(operation.buffer), true, "a chunk's update");
      touch(grad_shard(), true, "a chunk's gradient");
      touch(resident_shard(), true, "a chunk's cast");
      break;
    case Kind::kRefresh: touch(resident_shard().fill_(0xff), true, "a refresh"); break;
    case Kind::kFindMaxima: touch(model.fp8_scales().maxima(), true, "finding maxima"); break;
    case Kind::kQuantize:
      touch(model.fp8_scales().maxima(), false, "the maxima of a cast to FP8");
      for (const auto* unit : model.scheduled_units())
        touch(unit->resident_shard(), true, "a cast to FP8");
      break;
    case Kind::kUpdate:
      for (auto* unit : model.scheduled_units()) {
        if (const auto& shard = unit->shard(); options.offloads) {
          host_writes(shard.const_data_ptr(), shard.nbytes(), "the host's use of a shard");
        } else {
          touch(shard, true, "an update");
        }
        touch(unit->gradients().grad_shard(), true, "an update's gradient");
        if (!operation.keeps_frozen)
          touch(unit->frozen().shard(), true, "an edit of frozen weights");
      }
      break;
    default: break;
  }
}

}  // namespace tandem::test
