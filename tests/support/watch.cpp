#include "support/watch.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "engine/engine_state.h"
#include "support/job.h"

namespace tandem::test {
namespace {

using Kind = detail::Operation::Kind;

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
  backend.call(lane == detail::Lane::kCompute ? engine_.state().passes().executor().compute()
                                              : backend.communication_stream(),
               [=] { std::this_thread::sleep_for(std::chrono::microseconds(microseconds)); });
}

void Watch::observe(const Operation& operation) {
  seen_.push_back(operation);
  if (before) before(operation);
  auto& executor = engine_.state().passes().executor();
  const auto touch = [](const at::Tensor& tensor, bool writes, const char* what) {
    compute_touches(tensor.const_data_ptr(), tensor.nbytes(), writes, what);
  };
  const bool single_rank = engine_.state().model().root().sharding().group.size == 1;
  const auto weights = [&] { return executor.weights_of(operation); };
  const auto gradients = [&] {
    return single_rank ? executor.unit(operation.unit).gradients().grad_shard()
                       : executor.gradient_buffer(operation.buffer);
  };
  const auto before_frozen = [&] {
    if (engine_.state().model().frozen_parameters().empty()) return weights();
    return weights().slice(0, 0, frozen_starts_[operation.buffer]);
  };

  switch (operation.kind) {
    case Kind::kRecord:
      if (operation.signal == detail::Signal::kFree && engine_.compute_dtype() == at::kFloat &&
          !engine_.state().options().register_buffers)
        before_frozen().fill_(0xff);
      break;
    case Kind::kCast:
      touch((operation.keeps_frozen ? before_frozen() : weights()).fill_(0xff), true, "a cast");
      break;
    case Kind::kGather:
      frozen_starts_[operation.buffer] = executor.unit(operation.unit).layout().bytes;
      break;
    case Kind::kBind:
    case Kind::kUnbind: touch(weights(), false, "a unit's use of its weights"); break;
    case Kind::kOpen:
      if (single_rank) {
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
      touch(executor.unit(operation.unit).gradients().grad_shard(), true, "an accumulation");
      break;
    case Kind::kUpdate:
      for (auto* unit : engine_.state().model().scheduled_units()) {
        touch(unit->shard(), true, "an update");
        touch(unit->gradients().grad_shard(), true, "an update's gradient");
        if (!operation.keeps_frozen)
          touch(unit->frozen().shard(), true, "an edit of frozen weights");
      }
      break;
    default: break;
  }
}

}  // namespace tandem::test
