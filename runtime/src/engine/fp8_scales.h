#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/unit.h"
#include "kernels/table.h"
#include "world_state.h"

namespace tandem::detail {

/// The scales of the matrices that a model's units hold in FP8: either those that are frozen for
/// good, or all others. After each change of those weights, the three calls below, in their order,
/// cast this rank's parts into the frozen shards or the compute shards. Each covers the whole
/// model, and does nothing if it has no such matrix.
class Fp8Scales {
 public:
  Fp8Scales() = default;
  /// Also gives each of those parameters its `fp8_scale`. `label` names the all-reduce.
  Fp8Scales(const std::vector<std::shared_ptr<Unit>>& units, bool frozen, std::string label);

  /// The same on all ranks.
  bool empty() const { return !slices_.amaxes.defined(); }
  /// Reads each unit's `fp8_source`, and writes `maxima`.
  void find_maxima() const;
  /// Queues the all-reduce of `maxima`. A world of one rank needs none.
  void share_maxima(WorldState& world) const;
  /// Reads `maxima` and each unit's `fp8_source`, and writes `scales` and the compute shards.
  void quantize() const;
  /// All three, as if on the compute stream, while no gather runs. All ranks call it.
  void cast_inline(WorldState& world) const;

  /// Undefined if it is empty.
  const at::Tensor& maxima() const { return slices_.amaxes; }
  const at::Tensor& scales() const { return slices_.inverse_scales; }

 private:
  void all_reduce(Communicator& communicator) const;
  kernels::Table table() const { return kernels::table_for(maxima().device(), at::kBFloat16); }

  kernels::Fp8Slices slices_;
  std::string label_;
};

}  // namespace tandem::detail
