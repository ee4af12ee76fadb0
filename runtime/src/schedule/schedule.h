#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "schedule/call_order.h"
#include "schedule/operation.h"

namespace tandem::detail {

/// How many of a unit's parameters are trained.
enum class Trained : std::uint8_t { kNone, kSome, kAll };

/// The buffer of an operation that works on a unit's shard or gradient shard itself. The root's
/// operations name kRootBuffer even then.
constexpr int kNoBuffer = -1;

struct ScheduleOptions {
  /// Weights are gathered in another dtype than the shards have, and there is no compute shard.
  bool casts = false;
  /// Not counting the root's; 2 or more. With one for each unit, each keeps its own.
  int weight_buffers = 2;
  /// Gradients are sent in another dtype, and compute sums what arrives.
  bool packs = false;
  /// Several groups of ranks each hold the whole model.
  bool replicated = false;
  /// Otherwise compute waits for each transfer as soon as it is queued.
  bool overlaps = true;
  /// Gathers and reductions touch nothing but the buffers.
  bool in_place = false;
  /// The group is one rank, whose shards are whole. Nothing is gathered or reduced: weights are
  /// cast when they are needed, and backward writes and adds into the gradient shards.
  bool single_rank = false;
  /// The shards are in host memory, and are updated in chunks.
  bool offloads = false;
  /// The option `fp8` is on.
  bool fp8 = false;
  /// The gradient shards are bf16. Gradients reach them only by a store or an addition from a
  /// gradient buffer, in a group of one rank too.
  bool rounds_gradients = false;

  /// Whether each unit keeps its part of a weight buffer, which is refreshed when the weights
  /// change. Casts, gathers and binds then read that in place of the shard.
  bool has_compute_shards() const { return offloads || fp8; }
  /// Whether backward writes into the gradient shards themselves.
  bool opens_grad_shards() const { return single_rank && !rounds_gradients; }
  /// How many gradient buffers there are, with the root's.
  int gradient_buffers() const {
    if (opens_grad_shards()) return 0;
    return single_rank ? 2 : kGradientBuffers;
  }
  /// Whether compute reads the shards themselves. Replicas compute with copies, or a write that no
  /// check has seen would make them differ for ever.
  bool binds_shards() const { return single_rank && !casts && !replicated; }
  /// How many weight buffers `units` units get. A single rank prefetches nothing.
  int unit_buffers(int units) const {
    if (binds_shards()) return 0;
    return weight_buffers >= units ? units : weight_buffers - (single_rank ? 1 : 0);
  }
};

/// Decides which unit is in which buffer when. Unit calls go in; operations come out of `take`.
///
/// It knows no tensors, ranks or devices, so equal calls give equal operations on every rank.
/// Units are numbered from 0, and the root comes last.
class Schedule {
 public:
  Schedule(int units, const ScheduleOptions& options);

  const ScheduleOptions& options() const { return options_; }
  int root() const { return units_; }
  /// Whether a gather starts from this rank's part of the buffer, and not from its shard.
  bool gathers_in_place() const { return options_.casts || options_.in_place; }
  /// Including the root's.
  int weight_buffers() const { return static_cast<int>(weights_.size()); }
  /// Whether the unit is ever gathered into that weight buffer.
  bool may_use(int unit, int buffer) const;
  /// May change only between steps.
  void set_trained(int unit, Trained trained) { trained_[unit] = trained; }
  /// Whether this step has made a gradient for the unit.
  bool has_gradient(int unit) const { return has_gradient_[unit]; }

  /// `training` says whether a backward may follow.
  void begin_call(int unit, bool training);
  void end_call();

  /// `gates` lists the unit of each gate, in the order in which they will run.
  /// Unless it `trains`, the backward only passes through the units.
  void begin_backward(std::vector<int> gates, bool trains);
  /// Throws if that is not the next gate.
  void next_gate(int unit);
  void end_backward();

  /// Follows the step's last backward.
  void reduce_root();
  /// Orders compute after all communication.
  void drain();
  /// Follows the drain after `reduce_root`, once in a step.
  void sum_replicas();
  /// Follows a drain: passes `chunks[unit]` chunks of each unit through the offload buffers, and
  /// has the host wait for the last. Ranks may differ in these counts. `weights_changed` comes
  /// next.
  void update_offloaded(const std::vector<int>& chunks);
  /// Follows a drain and the first or any later write to the shards. Refreshes the compute shards
  /// and gathers the root.
  /// `frozen_too` says whether weights that are frozen for good may have been written.
  /// `written` lists the units whose shards may have been, and is empty for all.
  void weights_changed(bool frozen_too = false, const std::vector<int>& written = {});
  /// Forgets the step's gradients.
  void end_step();

  /// The operations decided since the last call.
  std::vector<Operation> take();

 private:
  using Kind = Operation::Kind;
  struct WeightBuffer {
    std::optional<int> unit;
    bool in_flight = false;  // compute has not waited for its latest gather
    std::uint64_t used_at = 0;
  };
  struct GradientBuffer {
    bool in_flight = false;
    std::optional<Operation> pending;  // stores the reduced part in the gradient shard
  };
  struct Place {
    int unit;
    int buffer;
  };

  bool has_buffer_per_unit() const { return weight_buffers() > units_; }
  /// Starts to gather those of `units` that are in no buffer, in this order, in place of the others
  /// that were used least recently. Returns the buffer of the first. A single rank fetches only
  /// that one.
  int fetch(std::vector<int> units);
  /// The units of the gates from `first` on, each once, and no more than there are buffers.
  std::vector<int> gates_from(std::size_t first) const;
  void gather(Place place);
  void await_weights(int buffer);
  void bind(Place place);
  void unbind();
  void open(Place place);
  void reduce(Place place);
  void await_reduction(int buffer);
  int next_gradient_buffer();
  /// Has the communication lane do `kind` to a gradient buffer, and compute do `then` after that.
  void send(Kind kind, Place place, std::optional<Kind> then);
  void await_reductions();
  void refresh_compute_shards(const std::vector<int>& written);
  /// Makes later work of lane `to` follow the work that lane `from` has so far.
  void order(Lane from, Lane to, Signal signal, int buffer);
  void emit(Kind kind, Place place, Lane lane = Lane::kCompute);
  void emit(Kind kind, Signal signal, int buffer, Lane lane);

  int units_;
  ScheduleOptions options_;
  std::vector<Trained> trained_;
  std::vector<bool> has_gradient_;
  CallOrder training_order_;
  CallOrder evaluation_order_;

  std::vector<WeightBuffer> weights_;
  /// For each of those, the unit whose frozen weights it holds. They outlast an update.
  std::vector<std::optional<int>> frozen_in_;
  std::array<GradientBuffer, kGradientBuffers> gradients_;
  std::uint64_t clock_ = 0;
  int last_gradient_buffer_ = 2;
  std::optional<Place> bound_;
  std::optional<Place> open_;
  bool root_open_ = false;
  std::vector<int> gates_;
  std::size_t next_gate_ = 0;
  bool trains_ = true;
  bool updated_in_chunks_ = false;  // which has refreshed the compute shards
  std::vector<Operation> operations_;
};

}  // namespace tandem::detail
