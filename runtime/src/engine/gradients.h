#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "engine/parameter.h"
#include "engine/sharding.h"
#include "schedule/layout.h"
#include "schedule/schedule.h"
#include "world_state.h"

namespace tandem::detail {

/// Takes a unit's gradients from autograd, through a gradient buffer, into its gradient shard. In a
/// group of one rank they go into the gradient shard directly.
class Gradients {
 public:
  Gradients(std::vector<Parameter>& parameters, const Layout& layout, const Sharding& sharding,
            at::Device device);

  /// Allocates the gradient shard anew, for exactly the parameters that are marked as trained.
  void allocate();
  Trained trained() const { return trained_; }
  /// The fp32 gradients of this rank's trained slices, with zeros between them.
  const at::Tensor& grad_shard() const { return grad_shard_; }

  /// Backward writes into `buffer` until `close`.
  void open(const at::Tensor& buffer);
  /// The same with the gradient shard as the buffer, keeping what this step has put there.
  void open_shard();
  bool is_open() const { return buffer_.defined(); }
  /// The parameter's range of the open buffer. The caller must add a gradient to it if
  /// `parameter.written` was set before this call, and otherwise overwrite it.
  at::Tensor claim(Parameter& parameter);
  void add(Parameter& parameter, const at::Tensor& gradient);
  /// Zeroes the ranges that got no gradient.
  void close();

  /// Queues the reduce-scatter, into the gradient shard or else in place.
  void reduce(WorldState& world, const std::string& label, const at::Tensor& buffer,
              bool to_shard) const;
  /// Copies or adds what was reduced in place to the gradient shard.
  void store_reduced(const at::Tensor& buffer, bool add) const;
  /// Queues the all-reduce of the gradient shard over its replicas.
  void sum_replicas(WorldState& world, const std::string& label) const;

  // In bf16, each rank receives the others' rounded parts and sums them itself, in fp32. Once it is
  // packed, the buffer is free: its first half takes what arrives, and its second the sums.
  void pack(const at::Tensor& buffer, const at::Tensor& packed) const;
  void all_to_all(WorldState& world, const std::string& label, const at::Tensor& packed,
                  const at::Tensor& buffer) const;
  void unpack(const at::Tensor& buffer, bool add) const;

 private:
  /// Elements of a gradient buffer that this rank owns, and their place in the gradient shard.
  struct Run {
    std::int64_t buffer_start;
    std::int64_t shard_start;
    std::int64_t length;
  };

  bool is_shard_open() const { return buffer_.is_same(grad_shard_); }
  /// Where a trained parameter starts in the open buffer.
  std::int64_t start_of(const Parameter& parameter) const;
  void store(const Run& run, const at::Tensor& from, bool add) const;

  std::vector<Parameter>& parameters_;
  const Layout& layout_;
  Sharding sharding_;
  at::Device device_;
  std::vector<Parameter*> by_position_;
  Trained trained_ = Trained::kNone;
  std::vector<Run> runs_;
  at::Tensor grad_shard_;
  at::Tensor buffer_;
};

}  // namespace tandem::detail
