#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "engine/fp8_scales.h"
#include "engine/recorder.h"
#include "engine/unit.h"
#include "schedule/schedule.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

class OffloadedUpdate;

/// Owns the buffers and events, and runs the schedule's operations on them.
class Executor {
 public:
  using Observer = std::function<void(const Operation&)>;

  /// `units` are in the schedule's order, the root last. The buffers are registered with `group`.
  Executor(WorldState& world, std::vector<Unit*> units, const Schedule& schedule, Group group,
           const EngineOptions& options, const Fp8Scales& fp8_scales);

  /// Allocates the gradient buffers that trained units need and that do not exist yet.
  void allocate_gradient_buffers();
  /// Makes each offload buffer at least that large. No transfer may be using them.
  void allocate_offload_buffers(std::int64_t bytes);
  /// Operations on chunks need `update`.
  void run(const std::vector<Operation>& operations, OffloadedUpdate* update = nullptr);
  /// The caller's current stream, ordered after the one that it used before.
  Stream compute();

  /// `observer` sees each operation just before it runs.
  void observe(Observer observer) { observer_ = std::move(observer); }
  Unit& unit(int index) const { return *units_[index]; }
  const at::Tensor& weight_buffer(int index) const { return weights_[index]; }
  /// The memory that a cast, gather or bind uses for its unit: a weight buffer, or its own.
  const at::Tensor& weights_of(const Operation& operation) const;
  /// Undefined while nothing that would use it is trained, or if the schedule has no such buffer.
  const at::Tensor& gradient_buffer(int index) const { return gradients_[index]; }
  /// Its copy in bf16. Undefined unless gradients are sent in bf16.
  const at::Tensor& packed_buffer(int index) const { return packed_[index]; }
  /// Bytes. Undefined until the first offloaded update.
  const at::Tensor& offload_buffer(int index) const { return offload_buffers_[index]; }
  /// The size of the root's weight and gradient buffers, or of all the others.
  std::int64_t buffer_bytes(bool of_root) const;
  std::int64_t offload_buffer_bytes() const;
  /// The size of the buffers that the communicator allocated, and not libtorch.
  std::int64_t registered_bytes() const { return registered_bytes_; }
  Recorder& recorder() { return recorder_; }

 private:
  at::Tensor allocate(std::int64_t length, at::ScalarType dtype);
  void run(const Operation& operation, Stream stream, OffloadedUpdate* update);
  void run_on_weights(const Operation& operation);
  void run_on_gradients(const Operation& operation);

  WorldState& world_;
  std::vector<Unit*> units_;
  Group group_;
  const Fp8Scales& fp8_scales_;
  ScheduleOptions options_;
  bool gathers_in_place_;
  bool registers_;
  std::int64_t registered_bytes_ = 0;
  std::vector<at::Tensor> weights_;
  std::array<at::Tensor, kGradientBuffers> gradients_;
  std::array<at::Tensor, kGradientBuffers> packed_;
  std::array<at::Tensor, kOffloadBuffers> offload_buffers_;
  std::vector<std::array<std::unique_ptr<Event>, kSignals>> events_;
  Recorder recorder_;
  Stream compute_;
  std::unique_ptr<Event> stream_switch_;
  Observer observer_;
};

}  // namespace tandem::detail
