#pragma once

#include <cstdint>
#include <vector>

#include "schedule/schedule.h"

// What the planner knows of a model and a job. Bytes are doubles, which no request overflows.
namespace tandem::detail {

/// Bytes of tensors that the model's code makes.
struct Footprint {
  double activations = 0;
  double logits = 0;

  double total() const { return activations + logits; }
  Footprint operator*(double factor) const { return {activations * factor, logits * factor}; }
  Footprint operator+(const Footprint& other) const {
    return {activations + other.activations, logits + other.logits};
  }
};

/// One run through a part of a model, on one micro-batch.
struct Pass {
  double flops = 0;
  /// Bytes that kernels other than matrix products read and write.
  double traffic = 0;
  /// Memory at its highest and at its end, less that at its start.
  Footprint rise;
  Footprint change;
};

struct Passes {
  Pass forward;
  Pass backward;
};

/// A unit, or a part of the root.
struct Stage {
  /// The elements of each parameter.
  std::vector<std::int64_t> parameters;
  Passes training;
  /// Of a unit: forward keeps only the input, and backward includes a second forward.
  Passes recomputed;
  Pass inference;
};

/// A model that calls each of its units once, in order, between two parts of the root.
struct Workload {
  Stage before;
  std::vector<Stage> units;
  Stage after;
  /// Whether weight gradients are made apart, and then copied into their buffer.
  bool copies_gradients = true;
};

struct Job {
  int ranks = 1;
  /// Ranks in a shard group; it divides `ranks`.
  int shard_size = 1;
  int weight_buffers = 2;
  /// How many of the first units are recomputed.
  int recompute = 0;
  /// Bytes per element of the compute dtype.
  int width = 4;
  bool reduces_in_bf16 = false;
  bool overlaps = true;
  /// Per rank and step. A fraction stands for a short last one.
  double micro_batches = 1;
  /// Whether all of them go through a unit before the next.
  bool by_layer = false;

  /// How many are under way at once.
  double together() const { return by_layer ? micro_batches : 1; }

  bool packs() const { return reduces_in_bf16 && shard_size > 1; }
};

/// Those that an engine would give its schedule.
ScheduleOptions schedule_options(const Job& job);

/// The elements of each unit's flat array, padding included. The root comes last.
std::vector<double> flat_lengths(const Workload& workload, int shard_size);
double count_parameters(const Stage& stage);
double count_parameters(const Workload& workload);

/// The passes that the job makes through one of the units.
inline const Passes& passes_of(const Workload& workload, const Job& job, int unit) {
  return unit < job.recompute ? workload.units[unit].recomputed : workload.units[unit].training;
}

}  // namespace tandem::detail
