#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "tandem/engine.h"
#include "tandem/model_costs.h"

// The planner, from inside a running job.
namespace tandem {
namespace detail {
class StepProfiler;
}

/// Measures the memory and time of each part of any sharded model, from its construction to the end
/// of the next `engine.backward`. `tandem plan --model FILE` scales that to other ranks, batches
/// and recomputation. The first step also allocates and compiles, so measure a later one.
///
/// All calls are local, and one rank is enough. On a GPU it resets libtorch's peak of memory.
class StepProfile {
 public:
  /// Construct it before the forward. That has `samples` samples on this rank. An engine has one at
  /// a time, and must outlive it.
  StepProfile(Engine& engine, std::int64_t samples);
  ~StepProfile();
  StepProfile(const StepProfile&) = delete;
  StepProfile& operator=(const StepProfile&) = delete;

  /// Throws now if a write to `path` would be refused later: it replaces only an earlier profile.
  static void check_path(const std::filesystem::path& path);
  /// Throws if the backward has not ended. On a GPU it waits for that backward.
  void write(const std::filesystem::path& path) const;

 private:
  std::unique_ptr<detail::StepProfiler> profiler_;
};

/// How a job trains, in the terms of the trainer's flags.
struct RunSettings {
  EngineOptions engine;
  /// Samples in a step, over all ranks; 0 for one micro-batch on each.
  std::int64_t global_batch = 0;
  /// The most samples that a rank runs at once; 0 for its whole share.
  std::int64_t micro_batch = 0;
  /// How many of the first units are recomputed.
  std::int64_t recompute = 0;
  /// Whether all micro-batches go through a unit before the next.
  bool by_layer = false;
  ModelCosts costs;
  /// Sharded fp32 copies of the weights that the program keeps, such as a moving average.
  int weight_copies = 0;
  /// How many ranks split each sequence. They count as one in the two batches above.
  int context_size = 1;
  /// Whether the optimizer is `tandem::Muon`, and not AdamW.
  bool muon = false;
};

/// If `error` comes from a failed allocation, or from a memory budget that cannot be met, returns
/// its message, what holds the memory, and the flags with which the planner has the run fit.
/// Without `settings.costs` it tells what it can from `engine`, which may be null or unattached.
/// Local, and it never throws.
std::optional<std::string> explain_out_of_memory(const std::exception_ptr& error,
                                                 const World& world, const RunSettings& settings,
                                                 const Engine* engine = nullptr);

}  // namespace tandem
