#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cost/cluster.h"
#include "cost/memory.h"
#include "cost/workload.h"

// The search for flags with which a job fits.
namespace tandem::detail::cost {

/// The command that gave a job. A remedy's flags are to be appended to it.
struct Command {
  /// `tandem plan`, which takes the ranks as a flag, and not a trainer.
  bool is_plan = false;
  /// Whether the global batch stays as it is with another micro-batch.
  bool fixes_global_batch = true;
  /// Whether a rank's memory stays as it is with other ranks.
  bool fixes_memory = true;
  /// Whether it has these flags, even with the values that they have by default.
  bool has_shard_size = false;
  bool has_fp8_min_width = false;
  bool has_micro_batch = true;
};

/// `job` on a rank whose experts get twice their even share of tokens in every layer. All flags
/// that the planner chooses leave room for that.
Job on_busiest_rank(Job job);

/// A job that trains on the same samples in each step as the one that did not fit.
struct Remedy {
  Job job;
  /// How it differs, in the command's flags.
  std::vector<std::string> changes;
  /// Their names, but for those that only keep the batch and the memory as they are.
  std::set<std::string> flags;
  /// Whether it rounds weights, state or products otherwise than that one.
  bool changes_arithmetic = false;
  /// Whether it moves the embedding and the head into units or out of them.
  bool moves_embeddings = false;
  /// As predicted, for one rank and step.
  MemoryPlan memory;
  double seconds = 0;
  /// See `on_busiest_rank`.
  MemoryPlan busiest_memory;
};

/// The jobs on the same ranks that fit, the best first: by their time, with a hundredth more for
/// each change. They split sequences further only where a micro-batch of one does not fit as it is.
/// None changes all the flags that a better one does and more. None changes the dtypes, offloading
/// or the embedding's units if its other flags are enough.
std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster,
                                  const Command& command = {});

/// What `named` leave out: the fastest job that fits, also with a bf16 state, offloading or sizes
/// that it does not need, and then the fastest that keeps the arithmetic. Each only if it is
/// clearly faster than those of `named` that it could replace.
std::vector<Remedy> find_faster_remedies(const Model& model, const Job& job, const Cluster& cluster,
                                         const Command& command, const std::vector<Remedy>& named);

/// `job` with the expert size that fits and is fastest, if that is clearly faster than its own.
std::optional<Remedy> find_faster_expert_size(const Model& model, const Job& job,
                                              const Cluster& cluster);

/// The leanest job with the same dtypes, on the fewest ranks above `job`'s with which it fits: any
/// number within a node, and then whole nodes. It offloads, has other units, or shares out experts
/// or sequences further, only if those ranks need that. Its global batch grows only if it has to,
/// to a multiple of the ranks. It is not timed.
std::optional<Remedy> find_more_ranks(const Model& model, const Job& job, const Cluster& cluster,
                                      const Command& command = {});

}  // namespace tandem::detail::cost
