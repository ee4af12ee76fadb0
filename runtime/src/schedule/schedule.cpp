#include "schedule/schedule.h"

#include <algorithm>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {

Schedule::Schedule(int units, const ScheduleOptions& options)
    : units_(units),
      options_(options),
      trained_(units + 1, Trained::kAll),
      has_gradient_(units + 1),
      training_order_(units, false),
      evaluation_order_(units, true),
      weights_(1 + options.unit_buffers(units)),
      frozen_in_(weights_.size()) {}

bool Schedule::may_use(int unit, int buffer) const {
  if (options_.binds_shards()) return false;
  if (unit == root() || buffer == kRootBuffer) return unit == root() && buffer == kRootBuffer;
  return !has_buffer_per_unit() || buffer == unit + 1;
}

void Schedule::begin_call(int unit, bool training) {
  auto& order = training ? training_order_ : evaluation_order_;
  order.observe(unit);
  auto wanted = order.upcoming(weight_buffers() - 2);
  wanted.insert(wanted.begin(), unit);
  bind({unit, fetch(std::move(wanted))});
}

void Schedule::end_call() { unbind(); }

void Schedule::begin_backward(std::vector<int> gates, bool trains) {
  training_order_.end_pass();
  gates_ = std::move(gates);
  next_gate_ = 0;
  trains_ = trains;
  if (trains && !root_open_ && trained_[root()] != Trained::kNone) {
    open({root(), kRootBuffer});
    root_open_ = true;
  }
  // The first gate's weights can be gathered while the root's part of backward runs.
  if (!gates_.empty()) fetch({gates_.front()});
}

void Schedule::next_gate(int unit) {
  if (next_gate_ == gates_.size() || gates_[next_gate_] != unit) {
    throw Error("autograd did not run its nodes in the reverse of their creation");
  }
  ++next_gate_;
  if (bound_ && bound_->unit == unit) return;  // consecutive calls share a gather and a reduction

  const auto closed = std::exchange(open_, std::nullopt);
  if (closed) emit(Kind::kClose, *closed);
  unbind();

  // The gather goes first: compute needs it at the next gate's start, the reduction's buffer later.
  const int buffer = fetch(gates_from(next_gate_ - 1));
  if (closed) reduce(*closed);
  bind({unit, buffer});

  if (!trains_ || trained_[unit] == Trained::kNone) return;
  last_gradient_buffer_ = 3 - last_gradient_buffer_;
  open_ = Place{unit, options_.single_rank ? kNoBuffer : last_gradient_buffer_};
  open(*open_);
}

void Schedule::end_backward() {
  const auto closed = std::exchange(open_, std::nullopt);
  if (closed) emit(Kind::kClose, *closed);
  unbind();
  if (closed) reduce(*closed);
}

void Schedule::reduce_root() {
  if (std::exchange(root_open_, false)) {
    emit(Kind::kClose, {root(), kRootBuffer});
    reduce({root(), kRootBuffer});
  }
}

void Schedule::drain() {
  // Oldest first, so that a unit's sums are made in the order of its reductions.
  for (const int buffer : {3 - last_gradient_buffer_, last_gradient_buffer_, kRootBuffer})
    await_reduction(buffer);
  for (int buffer = 0; buffer < weight_buffers(); ++buffer) await_weights(buffer);
}

// The root's gradient buffer is idle by now, so its events are reused.
void Schedule::sum_replicas() {
  if (!options_.replicated) return;
  emit(Kind::kRecord, Signal::kFilled, kRootBuffer, Lane::kCompute);
  emit(Kind::kWait, Signal::kFilled, kRootBuffer, Lane::kCommunication);
  for (int unit = 0; unit <= units_; ++unit) {
    if (has_gradient_[unit]) emit(Kind::kSumReplicas, {unit, kRootBuffer}, Lane::kCommunication);
  }
  emit(Kind::kRecord, Signal::kReduced, kRootBuffer, Lane::kCommunication);
  emit(Kind::kWait, Signal::kReduced, kRootBuffer, Lane::kCompute);
}

void Schedule::weights_changed(bool frozen_too) {
  const Place root_place{root(), kRootBuffer};
  if (weights_[kRootBuffer].unit) emit(Kind::kUnbind, root_place);
  operations_.push_back({.kind = Kind::kUpdate, .keeps_frozen = !frozen_too});
  if (frozen_too) std::ranges::fill(frozen_in_, std::nullopt);
  for (auto& buffer : weights_) buffer = {};
  training_order_.end_pass();

  gather(root_place);
  if (const auto first = training_order_.upcoming(1); !first.empty()) fetch(first);
  await_weights(kRootBuffer);
  emit(Kind::kBind, root_place);
}

void Schedule::end_step() { has_gradient_.assign(has_gradient_.size(), false); }

std::vector<Operation> Schedule::take() { return std::exchange(operations_, {}); }

int Schedule::fetch(std::vector<int> units) {
  if (options_.binds_shards()) return kNoBuffer;
  if (options_.single_rank) units.resize(1);
  const auto find = [&](int unit) {
    return std::ranges::find(weights_, unit, &WeightBuffer::unit);
  };
  for (const int unit : units) {
    if (const auto buffer = find(unit); buffer != weights_.end()) buffer->used_at = ++clock_;
  }
  for (const int unit : units) {
    if (find(unit) != weights_.end()) continue;
    const auto oldest =
        std::ranges::min_element(weights_.begin() + 1, weights_.end(), {}, &WeightBuffer::used_at);
    gather({unit, has_buffer_per_unit() ? unit + 1 : static_cast<int>(oldest - weights_.begin())});
  }
  return static_cast<int>(find(units.front()) - weights_.begin());
}

std::vector<int> Schedule::gates_from(std::size_t first) const {
  std::vector<int> units;
  for (auto gate = first; gate < gates_.size() && std::ssize(units) < weight_buffers() - 1;
       ++gate) {
    if (std::ranges::count(units, gates_[gate]) == 0) units.push_back(gates_[gate]);
  }
  return units;
}

void Schedule::gather(Place place) {
  if (options_.single_rank) {
    if (!options_.binds_shards()) emit(Kind::kCast, place);
    weights_[place.buffer] = {.unit = place.unit, .used_at = ++clock_};
    return;
  }
  const bool keeps_frozen = std::exchange(frozen_in_[place.buffer], place.unit) == place.unit;
  if (gathers_in_place()) {
    await_weights(place.buffer);  // a wrong prefetch may still be running
    emit(Kind::kCast, place);
    operations_.back().keeps_frozen = keeps_frozen;
  }
  emit(Kind::kRecord, Signal::kFree, place.buffer, Lane::kCompute);
  emit(Kind::kWait, Signal::kFree, place.buffer, Lane::kCommunication);
  emit(Kind::kGather, place, Lane::kCommunication);
  operations_.back().keeps_frozen = keeps_frozen;
  emit(Kind::kRecord, Signal::kReady, place.buffer, Lane::kCommunication);
  weights_[place.buffer] = {.unit = place.unit, .in_flight = true, .used_at = ++clock_};
  if (!options_.overlaps) await_weights(place.buffer);
}

void Schedule::await_weights(int buffer) {
  if (std::exchange(weights_[buffer].in_flight, false)) {
    emit(Kind::kWait, Signal::kReady, buffer, Lane::kCompute);
  }
}

void Schedule::bind(Place place) {
  if (!options_.single_rank) await_weights(place.buffer);
  emit(Kind::kBind, place);
  bound_ = place;
}

void Schedule::unbind() {
  if (const auto place = std::exchange(bound_, std::nullopt)) emit(Kind::kUnbind, *place);
}

void Schedule::open(Place place) {
  if (!options_.single_rank) await_reduction(place.buffer);
  emit(Kind::kOpen, place);
}

void Schedule::reduce(Place place) {
  const bool first = !has_gradient_[place.unit];
  const bool to_shard =
      first && trained_[place.unit] == Trained::kAll && !options_.packs && !options_.in_place;
  has_gradient_[place.unit] = true;
  if (options_.single_rank) return;
  if (options_.packs) emit(Kind::kPack, place);
  emit(Kind::kRecord, Signal::kFilled, place.buffer, Lane::kCompute);
  emit(Kind::kWait, Signal::kFilled, place.buffer, Lane::kCommunication);
  emit(to_shard ? Kind::kReduceToShard : Kind::kReduce, place, Lane::kCommunication);
  emit(Kind::kRecord, Signal::kReduced, place.buffer, Lane::kCommunication);

  auto& buffer = gradients_[place.buffer];
  buffer.in_flight = true;
  if (!to_shard)
    buffer.pending = {.kind = first ? Kind::kStore : Kind::kAccumulate,
                      .unit = place.unit,
                      .buffer = place.buffer};
  if (!options_.overlaps) await_reduction(place.buffer);
}

void Schedule::await_reduction(int buffer) {
  const auto state = std::exchange(gradients_[buffer], {});
  if (state.in_flight) emit(Kind::kWait, Signal::kReduced, buffer, Lane::kCompute);
  if (state.pending) operations_.push_back(*state.pending);
}

void Schedule::emit(Kind kind, Place place, Lane lane) {
  operations_.push_back({.kind = kind, .lane = lane, .unit = place.unit, .buffer = place.buffer});
}

void Schedule::emit(Kind kind, Signal signal, int buffer, Lane lane) {
  operations_.push_back({.kind = kind, .lane = lane, .buffer = buffer, .signal = signal});
}

}  // namespace tandem::detail
