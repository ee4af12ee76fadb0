#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "engine/binding.h"
#include "engine/parameter.h"
#include "engine/sharding.h"
#include "schedule/layout.h"
#include "world_state.h"

namespace tandem::detail {

/// A unit's parameters that are frozen for good. They have a flat array of their own, stored in the
/// dtypes that they compute in, so a gather moves them as they are and no gradient has room for
/// them. A group of one rank computes with the shard itself, and so does any rank with experts that
/// it alone holds.
///
/// Matrices in FP8 are cast into the shard when they change. Their slices stay in bf16, beside it.
class FrozenShard {
 public:
  /// Copies this rank's part of each parameter into the shard, and frees the rest.
  FrozenShard(std::vector<Parameter> parameters, const Sharding& sharding, at::Device device);

  bool empty() const { return parameters_.empty(); }
  std::vector<Parameter>& parameters() { return parameters_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const Layout& layout() const { return layout_; }
  /// As bytes, and as they are gathered.
  const at::Tensor& shard() const { return shard_; }
  /// This rank's part of the FP8 segment in bf16. Empty if there is none.
  const at::Tensor& fp8_source() const { return fp8_source_; }
  /// This rank's part of one segment, as the slices see it.
  at::Tensor values_of(const Layout::Segment& segment) const;
  Binding& binding() { return binding_; }
  const Binding& binding() const { return binding_; }

  /// What it takes of a weight buffer. The calls below are passed that much.
  std::int64_t buffer_bytes() const { return sharding_.group.size == 1 ? 0 : layout_.sent_bytes; }
  /// Copies the shard into this rank's parts of the buffer.
  void copy_to(const at::Tensor& buffer) const;
  /// Queues the all-gather, from those parts if `in_place` and otherwise from the shard.
  void gather(WorldState& world, const std::string& label, const at::Tensor& buffer,
              bool in_place) const;
  void bind(const at::Tensor& buffer);

  /// Throws if the program has turned `requires_grad` on for a parameter.
  void check_still_frozen() const;

 private:
  std::vector<Parameter> parameters_;
  Sharding sharding_;
  Layout layout_;
  at::Tensor shard_;
  at::Tensor fp8_source_;
  Binding binding_;
};

[[noreturn]] void throw_unfrozen(const std::string& name);

}  // namespace tandem::detail
