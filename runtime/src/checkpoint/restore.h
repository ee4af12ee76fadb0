#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/stored.h"
#include "tandem/checkpoints.h"
#include "world_state.h"

namespace tandem::detail {

/// A load in two phases. In the first, entries say what they need, which is checked and changes
/// nothing. Only if all ranks get through it do the actions run.
class Restore {
 public:
  /// Fills a tensor from the checkpoint, in the second phase.
  using Fill = std::function<void(const at::Tensor&)>;

  Restore(WorldState& world, StoredCheckpoint& stored, const ResumeOptions& options)
      : world_(world), stored_(stored), options_(options) {}

  const Manifest& manifest() const { return stored_.manifest(); }
  const std::filesystem::path& path() const { return stored_.path(); }
  bool weights_only() const { return options_.weights_only; }
  bool same_ranks() const { return manifest().ranks == world_.size(); }
  int rank() const { return world_.rank(); }
  bool has(const std::string& name) const { return manifest().tensors.contains(name); }

  // These throw, by name, if the thing is missing or does not fit.
  const std::string& value(const std::string& name) const;
  template <typename Number>
  Number number(const std::string& name) const;
  /// The elements from `begin` on of a sharded tensor.
  Fill slice(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape,
             std::int64_t begin);
  /// This rank's own tensor, or rank 0's on another number of ranks.
  Fill own(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape);
  /// The same for bytes of any length, which are read now.
  std::string own_bytes(const std::string& name);
  /// The same for the bytes that `rank` saved.
  std::string bytes_of(const std::string& name, int rank) const;

  /// Notes a change that other ranks need not see, such as one to this host's files.
  void note_local_change(std::string text) { local_changes_.push_back(std::move(text)); }
  /// Notes a change if the two values of a setting differ.
  void compare(const std::string& name, const std::string& saved, const std::string& now);
  bool has_changes() const { return !changes_.empty(); }
  /// Throws if there are changes, unless they are allowed.
  void check_changes() const;
  /// Throws if a tensor whose name starts with `prefix` was not asked for.
  void check_all_taken(const std::string& prefix) const;
  /// Tells the user of something that cannot be restored.
  void note(std::string text) { notes_.insert(std::move(text)); }

  /// Queues `action` for the second phase.
  void defer(std::function<void()> action) { actions_.push_back(std::move(action)); }
  /// Runs the second phase. All ranks call it.
  void apply();

 private:
  const Manifest::Tensor& take(const std::string& name, bool per_rank);
  StoredTensor take_own(const std::string& name);
  std::string changes() const;

  WorldState& world_;
  StoredCheckpoint& stored_;
  const ResumeOptions& options_;
  std::set<std::string> taken_;
  Texts changes_;
  std::vector<std::string> local_changes_;
  std::set<std::string> notes_;
  std::vector<std::function<void()>> actions_;
};

}  // namespace tandem::detail
