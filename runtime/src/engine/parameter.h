#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/fp8_weight.h"
#include "io/safetensors.h"
#include "schedule/layout.h"

namespace tandem::detail {

struct Sharding;

/// What a model adds to a weight: `scale` · `b` · `a`.
struct Adapter {
  at::Tensor a;
  at::Tensor b;
  double scale = 1;
};

/// The same, by the parameters' names.
struct NamedAdapter {
  std::string weight;
  std::string a;
  std::string b;
  double scale = 1;
};

/// Where a frozen parameter's values came from.
struct Origin {
  /// Of this rank's part of them, before they were rounded.
  std::uint64_t fingerprint = 0;
  /// The file or folder that they were imported from, and their name there; empty if they were not.
  std::filesystem::path path;
  std::string name;
  /// The stored tensors that hold the whole parameter, in order, but only if the import may have
  /// rounded it. They keep their files open.
  std::vector<StoredTensor> exact;
};

/// A floating-point parameter of a unit.
struct Parameter {
  /// The module's own tensor.
  at::Tensor tensor;
  /// Its dtype in forward and backward.
  at::ScalarType dtype = at::kFloat;
  /// Its paths from the model; several if it is tied. Known from `attach` on.
  std::vector<std::string> names;
  /// `kernels::key_of(name())`, for the random bits of rounding. Known from `attach` on.
  std::uint64_t key = 0;
  /// Of the whole parameter, with all of its experts.
  std::vector<std::int64_t> shape;
  /// A hash of some starting values, for the ranks to compare.
  std::uint64_t initial_hash = 0;
  Layout::Slot slot{};
  /// Whether it came through `Engine::shard`, and so is not the root's. Known from `attach` on.
  bool in_unit = false;
  /// Whether `mark_experts` has marked it.
  bool experts = false;
  /// What tandem/matrices.h has been told of it.
  std::vector<std::int64_t> joined_rows;
  bool is_embedding = false;

  /// Its part of this rank's shard, and that tensor's version after the engine last wrote to it.
  at::Tensor slice;
  std::int64_t slice_version = 0;

  /// Whether it required a gradient when this step began.
  bool trained = false;
  /// Its part of the unit's gradient shard, if trained.
  at::Tensor slice_gradient;
  /// Whether the open gradient buffer holds a gradient for it.
  bool written = false;
  /// Whether it got a gradient in this step: on this rank, and after `finish_gradients` on any.
  bool used = false;

  /// Whether it is frozen for good. Its slice is then in `dtype`, and no program sees that.
  bool frozen = false;
  Origin origin;
  std::optional<Adapter> adapter;

  Fp8Mark fp8_mark;
  /// Whether it is gathered and multiplied in FP8.
  bool in_fp8 = false;
  /// If so, what its bytes are multiplied by. A view, from `attach` on.
  at::Tensor fp8_scale;

  const std::string& name() const { return names.front(); }
  /// The shape of `tensor` in forward, with only this rank's experts.
  std::vector<std::int64_t> local_shape() const;
  /// Bytes per element in a weight buffer.
  int gathered_width() const { return in_fp8 ? 1 : static_cast<int>(c10::elementSize(dtype)); }
};

Layout lay_out(const std::vector<Parameter>& parameters, const Sharding& sharding);
/// One segment's part of `shard`, which holds this rank's bytes of a weight buffer.
at::Tensor own_part(const at::Tensor& shard, const Layout::Segment& segment);
/// Records the parameter's slot, shape and hash. Returns this rank's part of its values.
at::Tensor take_slot(Parameter& parameter, const Layout::Slot& slot);

/// A buffer or an integer parameter, which is not sharded.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

}  // namespace tandem::detail
