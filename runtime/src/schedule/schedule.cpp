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
  open_ = Place{unit, next_gradient_buffer()};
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
  await_reductions();
  for (int buffer = 0; buffer < weight_buffers(); ++buffer) await_weights(buffer);
}

void Schedule::sum_replicas() {
  if (!options_.replicated) return;
  if (options_.rounds_gradients) {
    // The sums are made in fp32, so they take turns in the gradient buffers.
    for (int unit = 0; unit <= units_; ++unit) {
      if (!has_gradient_[unit]) continue;
      const Place place{unit, unit == root() ? kRootBuffer : next_gradient_buffer()};
      await_reduction(place.buffer);
      emit(Kind::kWiden, place);
      send(Kind::kSumReplicas, place, Kind::kRoundSum);
    }
    await_reductions();
    return;
  }
  // The root's gradient buffer is idle by now, so its events are reused.
  order(Lane::kCompute, Lane::kCommunication, Signal::kFilled, kRootBuffer);
  for (int unit = 0; unit <= units_; ++unit) {
    if (has_gradient_[unit]) emit(Kind::kSumReplicas, {unit, kRootBuffer}, Lane::kCommunication);
  }
  order(Lane::kCommunication, Lane::kCompute, Signal::kReduced, kRootBuffer);
}

void Schedule::update_offloaded(const std::vector<int>& chunks) {
  std::vector<Operation> updates;
  for (int unit = 0; unit <= units_; ++unit) {
    for (int chunk = 0; chunk < chunks[unit]; ++chunk) {
      const auto buffer = static_cast<int>(updates.size() % kOffloadBuffers);
      updates.push_back(
          {.kind = Kind::kUpdateChunk, .unit = unit, .buffer = buffer, .chunk = chunk});
    }
  }
  const auto transfer = [&](Kind kind, Lane lane, Operation chunk, Signal done) {
    chunk.kind = kind;
    chunk.lane = lane;
    operations_.push_back(chunk);
    emit(Kind::kRecord, done, chunk.buffer, lane);
  };

  // A new buffer's memory was compute's, which may not be done with it.
  order(Lane::kCompute, Lane::kUpload, Signal::kUpdated, 0);
  // Uploads are queued as early as can be, since an optimizer may make the host wait for compute.
  const std::size_t ahead = options_.overlaps ? kOffloadBuffers : 1;
  std::size_t uploaded = 0;
  for (std::size_t next = 0; next < updates.size(); ++next) {
    for (; uploaded < std::min(next + ahead, updates.size()); ++uploaded) {
      if (uploaded >= ahead)
        emit(Kind::kWait, Signal::kDownloaded, updates[uploaded - ahead].buffer, Lane::kUpload);
      transfer(Kind::kUpload, Lane::kUpload, updates[uploaded], Signal::kUploaded);
    }
    const auto& update = updates[next];
    emit(Kind::kWait, Signal::kUploaded, update.buffer, Lane::kCompute);
    operations_.push_back(update);
    order(Lane::kCompute, Lane::kDownload, Signal::kUpdated, update.buffer);
    transfer(Kind::kDownload, Lane::kDownload, update, Signal::kDownloaded);
  }
  // Even without chunks, since the ranks compare their waits.
  if (updates.empty()) emit(Kind::kRecord, Signal::kDownloaded, 0, Lane::kDownload);
  emit(Kind::kHostWait, Signal::kDownloaded, updates.empty() ? 0 : updates.back().buffer,
       Lane::kCompute);
  updated_in_chunks_ = true;
}

void Schedule::weights_changed(bool frozen_too, const std::vector<int>& written) {
  const Place root_place{root(), kRootBuffer};
  if (weights_[kRootBuffer].unit) emit(Kind::kUnbind, root_place);
  for (const int unit : written.empty() ? std::vector{-1} : written)
    operations_.push_back({.kind = Kind::kUpdate, .unit = unit, .keeps_frozen = !frozen_too});
  refresh_compute_shards(written);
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
  order(Lane::kCompute, Lane::kCommunication, Signal::kFree, place.buffer);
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

int Schedule::next_gradient_buffer() {
  if (options_.opens_grad_shards()) return kNoBuffer;
  last_gradient_buffer_ = options_.single_rank ? 1 : 3 - last_gradient_buffer_;
  return last_gradient_buffer_;
}

void Schedule::open(Place place) {
  if (!options_.single_rank) await_reduction(place.buffer);
  emit(Kind::kOpen, place);
}

void Schedule::reduce(Place place) {
  const bool first = !has_gradient_[place.unit];
  has_gradient_[place.unit] = true;
  const Kind store = first ? Kind::kStore : Kind::kAccumulate;
  if (options_.single_rank) {
    if (options_.rounds_gradients) emit(store, place);
    return;
  }
  if (options_.packs) emit(Kind::kPack, place);
  if (first && trained_[place.unit] == Trained::kAll && !options_.packs && !options_.in_place &&
      !options_.rounds_gradients) {
    send(Kind::kReduceToShard, place, std::nullopt);
  } else {
    send(Kind::kReduce, place, store);
  }
}

void Schedule::send(Kind kind, Place place, std::optional<Kind> then) {
  order(Lane::kCompute, Lane::kCommunication, Signal::kFilled, place.buffer);
  emit(kind, place, Lane::kCommunication);
  emit(Kind::kRecord, Signal::kReduced, place.buffer, Lane::kCommunication);

  auto& buffer = gradients_[place.buffer];
  buffer.in_flight = true;
  if (then) buffer.pending = {.kind = *then, .unit = place.unit, .buffer = place.buffer};
  if (!options_.overlaps) await_reduction(place.buffer);
}

void Schedule::await_reduction(int buffer) {
  const auto state = std::exchange(gradients_[buffer], {});
  if (state.in_flight) emit(Kind::kWait, Signal::kReduced, buffer, Lane::kCompute);
  if (state.pending) operations_.push_back(*state.pending);
}

// Oldest first, so that a unit's sums are made in the order of its reductions.
void Schedule::await_reductions() {
  for (const int buffer : {3 - last_gradient_buffer_, last_gradient_buffer_, kRootBuffer})
    await_reduction(buffer);
}

void Schedule::refresh_compute_shards(const std::vector<int>& written) {
  if (!std::exchange(updated_in_chunks_, false) && options_.has_compute_shards()) {
    for (int unit = 0; unit <= units_; ++unit) {
      if (written.empty() || std::ranges::count(written, unit) > 0)
        emit(Kind::kRefresh, {unit, kNoBuffer});
    }
  }
  if (!options_.fp8) return;
  operations_.push_back({.kind = Kind::kFindMaxima});
  if (!options_.single_rank) {
    // No reduction is running, so the events of the root's gradient buffer are free.
    order(Lane::kCompute, Lane::kCommunication, Signal::kFilled, kRootBuffer);
    operations_.push_back({.kind = Kind::kShareMaxima, .lane = Lane::kCommunication});
    order(Lane::kCommunication, Lane::kCompute, Signal::kReduced, kRootBuffer);
  }
  operations_.push_back({.kind = Kind::kQuantize});
}

void Schedule::order(Lane from, Lane to, Signal signal, int buffer) {
  emit(Kind::kRecord, signal, buffer, from);
  emit(Kind::kWait, signal, buffer, to);
}

void Schedule::emit(Kind kind, Place place, Lane lane) {
  operations_.push_back({.kind = kind, .lane = lane, .unit = place.unit, .buffer = place.buffer});
}

void Schedule::emit(Kind kind, Signal signal, int buffer, Lane lane) {
  operations_.push_back({.kind = kind, .lane = lane, .buffer = buffer, .signal = signal});
}

}  // namespace tandem::detail
