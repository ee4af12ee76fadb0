#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "engine/binding.h"
#include "engine/compute_shard.h"
#include "engine/frozen_shard.h"
#include "engine/gradients.h"
#include "engine/parameter.h"
#include "engine/shard_spec.h"
#include "engine/watched_storage.h"
#include "schedule/layout.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// A sharded module's weights: their layout, this rank's shard, and the parameters that view a
/// gathered copy. A unit is passive: it knows neither its engine nor the schedule.
///
/// Its layout, parameters, shard, binding and gradients leave out the parameters that are frozen
/// for good. In a weight buffer those come after the others.
///
/// Experts that no other rank of the group has are never sent. They are cast into the weight
/// buffer, or, where that would be a mere copy, bound to the resident shard itself.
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
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;

  /// `index` is the unit's number in the schedule, or -1 if it has no weights. `label_suffix` tells
  /// its labels from those of another engine's unit.
  void set_name(const std::string& name, int index, const std::string& label_suffix);
  const std::string& name() const { return name_; }
  int index() const { return index_; }
  const Labels& labels() const { return labels_; }
  const UnitOptions& options() const { return options_; }
  /// Whether its weights have been used through `call_with_weight`, which is never recomputed.
  bool has_weight_calls() const { return has_weight_calls_; }
  void note_weight_call() { has_weight_calls_ = true; }

  const Sharding& sharding() const { return spec_.sharding; }
  const Layout& layout() const { return layout_; }
  std::vector<Parameter>& parameters() { return parameters_; }
  /// `tensor` must be one of them, or of the frozen ones.
  Parameter& parameter_of(const at::Tensor& tensor);
  /// The master weights, in the state's dtype. It is on the host if it is offloaded.
  const at::Tensor& shard() const { return shard_; }
  bool is_offloaded() const { return spec_.offloads(); }
  const ComputeShard& compute_shard() const { return compute_shard_; }
  /// What casts, gathers and binds read: the compute shard if there is one, and else the shard.
  const at::Tensor& resident_shard() const {
    return spec_.has_compute_shard() ? compute_shard_.bytes() : shard_;
  }
  /// What the FP8 segment is cast from: the shard, or with offloading the bf16 copy of that
  /// segment, which is undefined if there is none.
  const at::Tensor& fp8_source() const {
    return is_offloaded() ? compute_shard_.fp8_source() : shard_;
  }
  Binding& binding() { return binding_; }
  Gradients& gradients() { return gradients_; }
  const FrozenShard& frozen() const { return frozen_; }
  std::vector<Parameter>& frozen_parameters() { return frozen_.parameters(); }
  /// The frozen ones last.
  std::vector<Parameter*> all_parameters();
  /// The size of the weight buffer that it needs.
  std::int64_t buffer_bytes() const { return own_buffer_bytes() + frozen_.buffer_bytes(); }
  /// What the parameters that are not frozen take of a weight buffer.
  std::int64_t own_buffer_bytes() const {
    return binds_local_segments() ? layout_.sent_bytes : layout_.bytes;
  }
  /// How many of its elements pass through a weight buffer or a gradient buffer.
  std::int64_t buffered_length() const;

  /// Casts the shard into the compute shard, but for what `Fp8Scales` casts. From the host it goes
  /// piece by piece, and the host waits for each.
  void refresh() const;
  /// As `refresh`, for flat `values` on the device, which are the shard's from `shard_start` on.
  void refresh_range(std::int64_t shard_start, const at::Tensor& values) const {
    compute_shard_.store(shard_start, values);
  }

  /// Whether some segment reaches the weight buffer only by `cast`: the resident shard has another
  /// dtype, or no gather would bring it.
  bool needs_cast() const;
  /// Converts or copies the resident shard into this rank's parts of a weight buffer.
  void cast(const at::Tensor& buffer) const;
  /// Queues the all-gather, from those parts if `in_place` and otherwise from the resident shard.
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
  /// Also checks that frozen parameters still require no gradient. It leaves the checksum of an
  /// offloaded shard, which is slow and which forward does not read, to `host_slices_changed`.
  void check_slices(bool may_wait);
  bool host_slices_changed() const;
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
  void set_errors(const std::string& unbound, const std::string& opaque);
  /// The resident shard's part of a segment, in the dtype that it has there.
  at::Tensor resident_part(const Layout::Segment& segment) const;
  bool has_other_dtype(const Layout::Segment& segment) const;
  /// Whether compute reads the local segments, if there are any, in the resident shard.
  bool binds_local_segments() const;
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
  ComputeShard compute_shard_;
  WatchedStorage slices_;
  Binding binding_;
  Gradients gradients_;
  FrozenShard frozen_;
  bool has_weight_calls_ = false;
  bool has_waited_ = false;
  at::Tensor pending_write_flag_;
};

/// For a write that only a checksum shows: one to the root, or a unit's `pending_write_flag`.
[[noreturn]] void throw_untracked_write();

}  // namespace tandem::detail
