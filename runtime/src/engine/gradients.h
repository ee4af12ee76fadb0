#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "engine/parameter.h"
#include "schedule/layout.h"
#include "schedule/schedule.h"
#include "world_state.h"

namespace tandem::detail {

/// A unit's gradients on their way from autograd, through a buffer, to the shard's gradient. A
/// whole shard needs no buffer in between.
class Gradients {
 public:
  Gradients(std::vector<Parameter>& parameters, const Layout& layout, at::Device device);

  /// Keeps storage for exactly the parameters marked as trained.
  void allocate();
  Trained trained() const { return trained_; }
  /// The gradient of this rank's trained slices, with zeros between them.
  const at::Tensor& home() const { return home_; }

  void open(const at::Tensor& buffer);
  /// Opens the gradient of a whole shard as the buffer. It keeps what this step has put there.
  void open_shard();
  bool is_open() const { return buffer_.defined(); }
  /// The parameter's place in the open buffer, for a gradient that the caller is about to put
  /// there: by adding it if `parameter.written` was set, and else by overwriting.
  at::Tensor claim(Parameter& parameter);
  void add(Parameter& parameter, const at::Tensor& gradient);
  void close();

  /// Queues the sum over ranks, into `home` or else in place.
  void reduce(WorldState& world, const std::string& label, Team team, const at::Tensor& buffer,
              bool straight_home) const;
  /// Copies or adds what was reduced in place.
  void bring_home(const at::Tensor& buffer, bool add) const;

  // In bf16, each rank gets the others' rounded parts and sums them itself. Once packed, the buffer
  // is free: its first half takes what arrives, and its second the sums.
  void pack(const at::Tensor& buffer, const at::Tensor& packed) const;
  void exchange(WorldState& world, const std::string& label, Team team, const at::Tensor& packed,
                const at::Tensor& buffer) const;
  void unpack(const at::Tensor& buffer, int ranks, bool add) const;

 private:
  struct Run {
    std::int64_t buffer_start;
    std::int64_t home_start;
    std::int64_t length;
  };

  bool is_shard_open() const { return buffer_.is_same(home_); }
  /// Of a trained parameter, in the open buffer.
  std::int64_t start_of(const Parameter& parameter) const;
  void deliver(const Run& run, const at::Tensor& from, bool add) const;

  std::vector<Parameter>& parameters_;
  const Layout& layout_;
  at::Device device_;
  std::vector<Parameter*> by_position_;
  Trained trained_ = Trained::kNone;
  std::vector<Run> runs_;
  at::Tensor home_;
  at::Tensor buffer_;
};

}  // namespace tandem::detail
