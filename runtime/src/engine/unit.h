#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/binding.h"
#include "engine/gradients.h"
#include "engine/parameter.h"
#include "engine/sharding.h"
#include "engine/watched_storage.h"
#include "schedule/layout.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// A sharded module's weights: this rank's shard, and the parameters that a buffer restores.
class Unit {
 public:
  /// What the journal calls the unit's operations.
  struct Labels {
    std::string call;
    std::string gate;
    std::string gather;
    std::string reduce;
  };

  /// Takes this rank's part of each parameter and frees the rest.
  static std::shared_ptr<Unit> make(EngineState& engine, std::vector<Parameter> parameters,
                                    const UnitOptions& options);
  Unit(EngineState& engine, std::vector<Parameter> parameters, const UnitOptions& options);

  /// The unit that owns `tensor`, if that is a parameter of any engine.
  static std::shared_ptr<Unit> owner_of(const at::Tensor& tensor);

  /// Throws if the engine is gone.
  EngineState& engine() const;
  bool belongs_to(const EngineState& engine) const { return engine_ == &engine; }
  bool has_engine() const { return engine_ != nullptr; }
  void outlive_engine() { engine_ = nullptr; }

  /// `index` is the unit's number in the schedule, or -1 if it has no weights.
  void identify(const std::string& name, int index);
  const std::string& name() const { return name_; }
  int index() const { return index_; }
  const Labels& labels() const { return labels_; }
  const UnitOptions& options() const { return options_; }

  const Layout& layout() const { return layout_; }
  std::vector<Parameter>& parameters() { return parameters_; }
  const at::Tensor& shard() const { return shard_; }
  Binding& binding() { return binding_; }
  Gradients& gradients() { return gradients_; }

  /// Converts the shard into this rank's parts of a weight buffer.
  void cast(const at::Tensor& buffer, at::ScalarType dtype) const;
  /// Queues the gather, from those parts if `in_place` and otherwise from the shard.
  void gather(WorldState& world, const Sharding& sharding, const at::Tensor& buffer,
              bool in_place) const;
  /// This rank's part of a segment in a weight buffer, as bytes.
  at::Tensor own_bytes(const at::Tensor& buffer, const Layout::Segment& segment) const;

  /// Throws if a parameter was changed behind the engine's back.
  void check_parameters() const;
  /// Throws if the weights were written to since they were bound.
  void check_bound_weights(bool may_wait);
  /// Throws if a slice was changed behind the engine's back. Unless it `may_wait` for a GPU, it may
  /// leave the answer in `unread_writes`.
  void check_slices(bool may_wait);
  /// A flag on the device, or undefined: whether a check that did not wait has found a write.
  const at::Tensor& unread_writes() const { return unread_writes_; }
  bool takes_checksums() const { return slices_.is_exposed() || binding_.takes_checksums(); }
  /// Lets the slices be written, until `weights_changed`.
  void open_slices() { slices_.stop_watching(); }
  /// Accepts the slices' present values, and outdates graphs built on earlier ones.
  void weights_changed();

 private:
  /// Reads a flag from a checksum. On a GPU only the unit's first is worth a wait in training.
  bool is_set(const at::Tensor& changed, bool may_wait);

  EngineState* engine_;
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
  bool has_waited_ = false;
  at::Tensor unread_writes_;
};

/// For a write to the root, or a unit's `unread_writes`, which only a checksum shows.
[[noreturn]] void refuse_disturbed_root();
[[noreturn]] void refuse_loss_on_slices();

}  // namespace tandem::detail
