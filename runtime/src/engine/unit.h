#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "engine/binding.h"
#include "engine/frozen_shard.h"
#include "engine/gradients.h"
#include "engine/parameter.h"
#include "engine/sharding.h"
#include "engine/watched_storage.h"
#include "schedule/layout.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// Over which ranks a unit is sharded, and where and in which dtype this rank stores its shard.
struct ShardSpec {
  Sharding sharding;
  at::Device device;
  /// Not implied by `device`, since the tests emulate a GPU on CPU tensors.
  DeviceKind device_kind;
  at::ScalarType dtype = at::kFloat;
};

/// A sharded module's weights: their layout, this rank's shard, and the parameters that view a
/// gathered copy. A unit is passive: it knows neither its engine nor the schedule.
///
/// Its layout, parameters, shard, binding and gradients leave out the parameters that are frozen
/// for good. In a weight buffer those come after the others.
class Unit {
 public:
  /// The names of the unit's operations in the journal.
  struct Labels {
    std::string call;
    std::string gate;
    std::string gather;
    std::string reduce;
  };

  /// Copies this rank's part of each parameter into the shard, and frees the rest.
  Unit(std::vector<Parameter> parameters, const ShardSpec& spec, const UnitOptions& options);

  /// `index` is the unit's number in the schedule, or -1 if it has no weights. `label_suffix` tells
  /// its labels from those of another engine's unit.
  void set_name(const std::string& name, int index, const std::string& label_suffix);
  const std::string& name() const { return name_; }
  int index() const { return index_; }
  const Labels& labels() const { return labels_; }
  const UnitOptions& options() const { return options_; }

  const Sharding& sharding() const { return spec_.sharding; }
  const Layout& layout() const { return layout_; }
  std::vector<Parameter>& parameters() { return parameters_; }
  const at::Tensor& shard() const { return shard_; }
  Binding& binding() { return binding_; }
  Gradients& gradients() { return gradients_; }
  const FrozenShard& frozen() const { return frozen_; }
  std::vector<Parameter>& frozen_parameters() { return frozen_.parameters(); }
  /// The frozen ones last.
  std::vector<Parameter*> all_parameters();
  /// The size of the weight buffer that it needs.
  std::int64_t buffer_bytes() const { return layout_.bytes + frozen_.buffer_bytes(); }

  /// Converts the shard into this rank's parts of a weight buffer.
  void cast(const at::Tensor& buffer, at::ScalarType dtype) const;
  /// Queues the all-gather, from those parts if `in_place` and otherwise from the shard.
  void gather(WorldState& world, const at::Tensor& buffer, bool in_place) const;
  /// The same two for the frozen parameters, which need no conversion.
  void copy_frozen(const at::Tensor& buffer) const;
  void gather_frozen(WorldState& world, const at::Tensor& buffer, bool in_place) const;

  // These cover all parameters; see Binding.
  void bind(const at::Tensor& buffer);
  void unbind();
  void restore_views();
  bool shares_memory_with(const at::Tensor& tensor) const;
  at::Tensor bound_weights_changed() const;
  bool checksums_bound_weights() const {
    return binding_.takes_checksums() || frozen_.binding().takes_checksums();
  }

  // These throw if the program has written to weights in a way that would be lost. Reading a
  // checksum waits for a GPU, so without `may_wait` the result may go to `pending_write_flag`.
  /// Checks versions, shapes and storages, and needs no checksum.
  void check_parameters() const;
  /// Checks the gathered weights, since they were bound.
  void check_bound_weights(bool may_wait);
  /// Also checks that frozen parameters still require no gradient.
  void check_slices(bool may_wait);
  /// A flag on the device, or undefined: whether a checksum that the host has not read differs.
  const at::Tensor& pending_write_flag() const { return pending_write_flag_; }
  bool takes_checksums() const { return slices_.is_exposed() || checksums_bound_weights(); }

  /// Lets the slices be written, until `weights_changed`.
  void allow_slice_writes() { slices_.stop_watching(); }
  /// Accepts the slices' present values, and invalidates graphs that were built on earlier ones.
  void weights_changed();

 private:
  /// Reads a checksum's flag, or defers that. In training a unit waits for a GPU only once.
  bool read_flag(const at::Tensor& changed, bool may_wait);
  void set_unbound_error(const std::string& message);
  /// Undefined if they need no room there.
  at::Tensor frozen_part(const at::Tensor& buffer) const;

  ShardSpec spec_;
  UnitOptions options_;
  std::string name_;
  int index_ = -1;
  Labels labels_;
  std::vector<Parameter> parameters_;
  Layout layout_;
  at::Tensor shard_;
  WatchedStorage slices_;
  Binding binding_;
  Gradients gradients_;
  FrozenShard frozen_;
  bool has_waited_ = false;
  at::Tensor pending_write_flag_;
};

/// For a write that only a checksum shows: one to the root, or a unit's `pending_write_flag`.
[[noreturn]] void throw_untracked_write();

}  // namespace tandem::detail
