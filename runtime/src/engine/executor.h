#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "engine/recorder.h"
#include "engine/unit.h"
#include "schedule/schedule.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// Owns the buffers and events, and runs the schedule's operations on them.
class Executor {
 public:
  using Observer = std::function<void(const Operation&)>;

  /// `units` are in the schedule's order, the root last. The buffers are registered with `group`.
  Executor(WorldState& world, std::vector<Unit*> units, const Schedule& schedule, Group group,
           const EngineOptions& options);

  /// Allocates the gradient buffers that trained units need and that do not exist yet.
  void allocate_gradient_buffers();
  void run(const std::vector<Operation>& operations);
  /// The caller's current stream, ordered after the one that it used before.
  Stream compute();

  /// `observer` sees each operation just before it runs.
  void observe(Observer observer) { observer_ = std::move(observer); }
  Unit& unit(int index) const { return *units_[index]; }
  const at::Tensor& weight_buffer(int index) const { return weights_[index]; }
  /// The memory that a cast, gather or bind uses for its unit: a weight buffer, or the shard.
  const at::Tensor& weights_of(const Operation& operation) const;
  /// Undefined while nothing that would use it is trained, and in a group of one rank.
  const at::Tensor& gradient_buffer(int index) const { return gradients_[index]; }
  /// Its copy in bf16. Undefined unless gradients are sent in bf16.
  const at::Tensor& packed_buffer(int index) const { return packed_[index]; }
  /// The size of the root's buffers, or of all the others.
  std::int64_t buffer_bytes(bool of_root) const;
  /// The size of the buffers that the communicator allocated, and not libtorch.
  std::int64_t registered_bytes() const { return registered_bytes_; }
  Recorder& recorder() { return recorder_; }

 private:
  at::Tensor allocate(std::int64_t length, at::ScalarType dtype);
  void run(const Operation& operation, Stream stream);

  WorldState& world_;
  std::vector<Unit*> units_;
  Group group_;
  at::ScalarType compute_dtype_;
  bool packs_;
  bool gathers_in_place_;
  bool gathers_frozen_in_place_;
  bool registers_;
  bool single_rank_;
  bool binds_shards_;
  std::int64_t registered_bytes_ = 0;
  std::vector<at::Tensor> weights_;
  std::array<at::Tensor, kGradientBuffers> gradients_;
  std::array<at::Tensor, kGradientBuffers> packed_;
  std::vector<std::array<std::unique_ptr<Event>, kSignals>> events_;
  Recorder recorder_;
  Stream compute_;
  std::unique_ptr<Event> stream_switch_;
  Observer observer_;
};

}  // namespace tandem::detail
