#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "engine/parameter.h"
#include "engine/shard_spec.h"
#include "schedule/layout.h"
#include "schedule/schedule.h"
#include "world_state.h"

namespace tandem::detail {

/// Takes a unit's gradients from autograd, through a gradient buffer, into its gradient shard. In a
/// group of one rank they go into an fp32 gradient shard directly, and so do those of experts that
/// no other rank of the group has.
///
/// Gradient buffers are fp32. What goes from one into a bf16 shard is rounded stochastically, once.
class Gradients {
 public:
  /// All three outlive it.
  Gradients(std::vector<Parameter>& parameters, const Layout& layout, const ShardSpec& spec);
  /// `index` tells this unit's random bits from the others'.
  void set_unit(int index) { unit_ = index; }

  /// Allocates the gradient shard anew, for exactly the parameters that are marked as trained.
  void allocate();
  Trained trained() const { return trained_; }
  /// The gradients of this rank's trained slices, in the state's dtype, with zeros between them.
  const at::Tensor& grad_shard() const { return grad_shard_; }

  /// The elements that it needs of a gradient buffer.
  std::int64_t buffer_length() const { return rounds() ? layout_.length : layout_.sent_length; }

  /// Backward writes into `buffer` until `close`.
  void open(const at::Tensor& buffer);
  /// The same with an fp32 gradient shard as the buffer, keeping what this step has put there.
  void open_shard() { open(grad_shard_); }
  bool is_open() const { return buffer_.defined(); }
  /// The parameter's range of the open buffer. The caller must add a gradient to it if
  /// `parameter.written` was set before this call, and otherwise overwrite it.
  at::Tensor claim(Parameter& parameter);
  void add(Parameter& parameter, const at::Tensor& gradient);
  /// Zeroes the ranges that got no gradient.
  void close();

  /// Queues each reduce-scatter, into an fp32 gradient shard or else in place.
  void reduce(WorldState& world, const std::string& label, const at::Tensor& buffer,
              bool to_shard) const;
  /// Copies or adds what was reduced in place to the gradient shard. A group of one rank has
  /// nothing to reduce first.
  void store_reduced(const at::Tensor& buffer, bool add);
  /// Queues the all-reduce of an fp32 gradient shard over its replicas.
  void sum_replicas(WorldState& world, const std::string& label) const;

  // A bf16 gradient shard is summed over its replicas in a gradient buffer, by these three in turn.
  // All replicas round the sum with the same bits.
  void widen(const at::Tensor& buffer) const;
  void sum_replicas(WorldState& world, const std::string& label, const at::Tensor& buffer) const;
  void round_sum(const at::Tensor& buffer);

  // In bf16, each rank receives the others' rounded parts and sums them itself, in fp32. Once it is
  // packed, the buffer is free: its first half takes what arrives, and its second the sums. Local
  // segments lie past both, and are never rounded for sending.
  void pack(const at::Tensor& buffer, const at::Tensor& packed) const;
  void all_to_all(WorldState& world, const std::string& label, const at::Tensor& packed,
                  const at::Tensor& buffer) const;
  void unpack(const at::Tensor& buffer, bool add);

 private:
  /// Elements of a gradient buffer that this rank owns, and their place in the gradient shard.
  struct Run {
    std::int64_t buffer_start;
    std::int64_t shard_start;
    std::int64_t length;
  };

  /// Whether backward writes the parameter's gradient into the gradient shard, whatever is open.
  bool bypasses_buffers(const Parameter& parameter) const;
  /// The same, or because the shard is open.
  bool is_written_in_shard(const Parameter& parameter) const;
  /// Where a trained parameter starts in the memory that it is written to.
  std::int64_t start_of(const Parameter& parameter) const;
  /// Zeroes what no gradient was written to, in [begin, end) of the gradient shard or the buffer.
  void zero_gaps(bool in_shard, std::int64_t begin, std::int64_t end) const;
  bool rounds() const { return spec_.state_dtype != at::kFloat; }
  /// Precedes each pass of stores over the gradient shard, and draws fresh random bits for it.
  void begin_stores(bool is_first_of_step);
  void store(const Run& run, const at::Tensor& from, bool add) const;

  std::vector<Parameter>& parameters_;
  const Layout& layout_;
  const ShardSpec& spec_;
  int unit_ = -1;
  std::vector<Parameter*> by_position_;
  Trained trained_ = Trained::kNone;
  std::vector<Run> runs_;
  at::Tensor grad_shard_;
  /// From here on, it holds the gradients that bypass the buffers.
  std::int64_t bypass_start_ = 0;
  at::Tensor buffer_;
  /// Names the random bits of the latest pass of stores.
  std::uint64_t rounding_key_ = 0;
};

}  // namespace tandem::detail
