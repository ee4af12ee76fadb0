#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/parameter.h"
#include "engine/update_state.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// This rank's part of one parameter.
struct NamedSlice {
  /// The parameter's paths in the model; several if it is tied.
  std::vector<std::string> names;
  /// Of the whole parameter.
  std::vector<std::int64_t> shape;
  /// `values` holds the flattened parameter's elements from `begin` on. It may be empty.
  std::int64_t begin = 0;
  at::Tensor values;
  bool requires_grad = false;
  /// Of the ranks that hold the same slice, only the first writes it to files.
  bool is_first_replica = true;
  /// Null unless the parameter is frozen for good. Whoever writes `values` must update it.
  Origin* origin = nullptr;

  const std::string& name() const { return names.front(); }
};

/// All that checkpoints, imports and exports see of an engine: its tensors by name, and safe
/// moments to read and write them. It is a view, and the engine must outlive it.
class StateDict {
 public:
  explicit StateDict(Engine& engine) : engine_(&engine.state()) {}

  // These are local.
  WorldState& world() const;
  const EngineOptions& options() const;
  at::Device device() const;
  /// False in the unsharded run of `verify`, where there is nothing to read or write.
  bool is_sharded() const;
  /// Throws unless the engine is attached, has not failed, and is in no call, backward or edit.
  void check_idle(const char* call) const;

  /// The master weights, in the order of the model's `named_parameters()`. They may be offloaded.
  std::vector<NamedSlice> slices() const;
  /// Those of the parameters that are frozen for good, in the dtypes that they compute in.
  std::vector<NamedSlice> frozen_slices() const;
  /// Both, the frozen ones last.
  std::vector<NamedSlice> all_slices() const;
  const std::vector<NamedAdapter>& adapters() const;
  /// The one whose `values` are this very tensor, if any.
  std::optional<NamedSlice> find(const at::Tensor& values) const;
  /// Buffers and integer parameters, of which each rank has its own.
  const std::vector<NamedTensor>& buffers() const;
  UpdateState& update_state() const;

  // All ranks make these calls.
  /// Throws unless the slices, the buffers and `update_state` are all there is to save, as they are
  /// between steps. It waits for the last step.
  void check_between_steps(const char* call) const;
  /// Runs `reader` once the last step and all communication have finished.
  void read(const char* call, const std::function<void()>& reader) const;
  /// Runs `writer`, which fills slices and buffers, and has forward use the new values. If it
  /// throws, the engine stops.
  void write(const char* call, const std::function<void()>& writer) const;

 private:
  EngineState* engine_;
};

/// Whether `tensor` is a module's parameter that some engine has sharded.
bool is_sharded_parameter(const at::Tensor& tensor);

}  // namespace tandem::detail
