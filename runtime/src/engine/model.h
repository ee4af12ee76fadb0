#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/fp8_scales.h"
#include "engine/original_storage.h"
#include "engine/parameter.h"
#include "engine/sharing.h"
#include "engine/unit.h"
#include "tandem/group.h"

namespace tandem::detail {

/// An engine's units, and how they make up the user's model. Like the units, it is passive.
class Model {
 public:
  /// Every unit gets `spec`. `label_suffix` tells this engine from others in the journal.
  Model(ShardSpec spec, std::string label_suffix)
      : spec_(std::move(spec)), label_suffix_(std::move(label_suffix)) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// `module` was move-constructed from `moved_from`, which is kept since its members may still
  /// point at that.
  std::shared_ptr<Unit> add_unit(torch::nn::Module& module,
                                 std::shared_ptr<torch::nn::Module> moved_from,
                                 const UnitOptions& options);
  /// Names the units and makes the root. Throws if weights are shared in a way that cannot work.
  void attach(torch::nn::Module& model);

  const Sharding& sharding() const { return spec_.sharding; }
  at::Device device() const { return spec_.device; }
  bool has_compute_shards() const { return spec_.has_compute_shard(); }
  /// Whether weights must be cast before they are gathered or bound: `ScheduleOptions::casts`.
  bool casts_weights() const;
  /// These three are complete from `attach` on.
  const Fp8Scales& fp8_scales() const { return fp8_scales_; }
  const Fp8Scales& frozen_fp8_scales() const { return frozen_fp8_scales_; }
  const Fp8Layers& fp8_layers() const { return fp8_layers_; }
  /// Empty with an expert size of 1, and before `attach`.
  const std::optional<ProcessGroup>& expert_group() const { return expert_group_; }
  void set_expert_group(ProcessGroup group) { expert_group_ = std::move(group); }
  /// The name in the journal of an operation on this model.
  std::string label(const std::string& operation) const { return operation + label_suffix_; }
  /// Everything that must be the same on all ranks, a line for each thing.
  std::vector<std::string> describe() const;

  /// All units, in the model's order, the root last.
  const std::vector<std::shared_ptr<Unit>>& units() const { return units_; }
  Unit& root() const { return *units_.back(); }
  bool contains(const Unit& unit) const;
  /// The units that take part in the schedule, by their index.
  std::vector<Unit*> scheduled_units() const;
  /// Those that have slices, in the order of the model's `named_parameters()`.
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  /// The others, which are frozen for good.
  const std::vector<Parameter*>& frozen_parameters() const { return frozen_parameters_; }
  /// Both, the frozen ones last.
  std::vector<Parameter*> all_parameters() const;
  const std::vector<NamedAdapter>& adapters() const { return adapters_; }
  /// Buffers and integer parameters.
  const std::vector<NamedTensor>& unsharded() const { return unsharded_; }
  OriginalStorage& original_storage() { return original_storage_; }

  /// Throws if the model has gained a parameter to train since `attach`.
  void check_complete() const;
  /// Throws if the program has written to weights or slices without telling the engine.
  void check_unmodified() const;
  /// A flag on the device: whether a checksum shows such a write that no check has thrown for yet.
  at::Tensor untracked_write_flag() const;
  /// Precedes any write to the shards: waits for a checkpoint that still reads them on the host.
  void wait_for_readers() const;
  /// The same, and lets the slices be written until the new weights are published.
  void allow_slice_writes();

 private:
  std::shared_ptr<Unit> make_unit(std::vector<Parameter> parameters, const UnitOptions& options);
  void order_units(const torch::nn::Module& model);
  void name_tensors(const torch::nn::Module& model);
  void name_adapters();

  ShardSpec spec_;
  std::string label_suffix_;
  std::weak_ptr<torch::nn::Module> module_;  // empty for a model on the stack
  std::vector<std::shared_ptr<Unit>> units_;
  std::vector<std::shared_ptr<torch::nn::Module>> moved_from_;
  SharingCheck sharing_;
  OriginalStorage original_storage_;
  std::vector<Parameter*> parameters_;
  std::vector<Parameter*> frozen_parameters_;
  std::vector<NamedAdapter> adapters_;
  std::vector<NamedTensor> unsharded_;
  std::optional<ProcessGroup> expert_group_;
  Fp8Layers fp8_layers_;
  Fp8Scales fp8_scales_;
  Fp8Scales frozen_fp8_scales_;
};

}  // namespace tandem::detail
