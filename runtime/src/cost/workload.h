#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "schedule/schedule.h"

// What the planner knows of a model and a job. Bytes are doubles, which no request overflows.
namespace tandem::detail::cost {

constexpr double kFloat = 4;
constexpr double kBFloat16 = 2;
/// Limits on a model, which keep counts within 64 bits and the simulation quick.
constexpr double kMostParameters = 1e15;
constexpr int kMostUnits = 4096;
constexpr std::int64_t kMostExperts = 1 << 16;
constexpr int kUsualLoraRank = 16;
/// The defaults of `EngineOptions`.
constexpr std::int64_t kUsualFp8MinWidth = 1536;
constexpr std::int64_t kUsualOffloadChunk = std::int64_t{1} << 24;

inline double real(std::int64_t count) { return static_cast<double>(count); }

/// All-to-alls among one group of ranks, which compute waits for.
struct AllToAlls {
  double calls = 0;
  /// Of the tensors that a rank puts in, with the parts that it keeps.
  double bytes = 0;

  AllToAlls operator+(const AllToAlls& other) const {
    return {calls + other.calls, bytes + other.bytes};
  }
  AllToAlls operator*(double factor) const { return {calls * factor, bytes * factor}; }
};

/// What kernels ask of a device. The times for these add up.
struct Work {
  /// Of matrix products that are neither in FP8 nor grouped.
  double flops = 0;
  /// Bytes read and written by kernels that run at the speed of memory.
  double traffic = 0;
  /// A multiprocessor's cycles, for kernels that their instructions hold back.
  double cycles = 0;
  double launches = 0;
  /// Stands for all of the above where a real step was timed.
  double measured_seconds = 0;
  double fp8_flops = 0;
  /// Of `_grouped_mm`.
  double grouped_flops = 0;
  /// Among the ranks that share out the experts, and among those that split a sequence.
  AllToAlls to_experts;
  AllToAlls in_context;
  /// How often the host waits for the device.
  double host_waits = 0;

  double all_flops() const { return flops + fp8_flops + grouped_flops; }
  double all_to_alls() const { return to_experts.calls + in_context.calls; }
  Work operator+(const Work& other) const;
  Work operator*(double factor) const;
};

/// One kernel that runs through contiguous tensors of these bytes in all.
inline Work dense_kernel(double bytes) { return {.traffic = bytes, .launches = 1}; }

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

/// One run through a part of a model, with the micro-batches that share a backward.
struct Pass {
  Work work;
  /// Memory at its highest and at its end, less that at its start.
  Footprint rise;
  Footprint change;
  /// The part of `work` before its first all-to-all, if it has any. Only that part can hide the
  /// gathers and reductions that were queued before the pass.
  Work opening;

  /// This pass, followed by `next`.
  Pass then(const Pass& next) const;
};

struct Passes {
  Pass forward;
  Pass backward;
};

/// A call of a unit, or a part of the root.
struct Stage {
  /// -1 for the root, and for a unit without weights.
  int unit = -1;
  Passes training;
  /// Of a call: forward keeps only the input, and backward includes a second forward.
  Passes recomputed;
  Pass inference;
  bool has_backward = true;

  bool has_gate() const { return unit >= 0 && has_backward; }
};

/// A trained parameter that Muon takes: `copies` times, matrices of each of these numbers of rows.
struct Matrices {
  std::vector<std::int64_t> rows;
  std::int64_t columns = 0;
  std::int64_t copies = 1;
};

struct Weights {
  /// The elements of each parameter that has master weights.
  std::vector<std::int64_t> counts;
  /// How many of all those elements are not trained.
  double frozen = 0;
  /// The elements of each other parameter: `freeze` has those stored in the compute dtype alone.
  std::vector<std::int64_t> stored_frozen;
  /// The indices in `counts`, and in `stored_frozen`, of the matrices that are gathered in FP8.
  std::set<std::size_t> in_fp8;
  std::set<std::size_t> frozen_in_fp8;
  /// Of a unit: whether `Job::recompute` counts it. An embedding and a head are never recomputed.
  bool is_recomputable = true;
  /// The indices in `counts`, and in `stored_frozen`, of stacked experts. Their counts are whole.
  std::set<std::size_t> experts;
  std::set<std::size_t> frozen_experts;
  /// How many elements belong to the experts that a token does not go to.
  double inactive = 0;
  /// By their index in `counts`.
  std::map<std::size_t, Matrices> matrices;

  double with_masters() const;
  double trained() const { return with_masters() - frozen; }
  double total() const;
  double active() const { return total() - inactive; }
  double in_matrices() const;
};

/// As `tandem::Fp8Layers`.
struct Fp8Counts {
  std::int64_t in_fp8 = 0;
  std::int64_t too_small = 0;
  std::int64_t misshapen = 0;
};

/// A model that calls its units between two parts of the root. Backward takes the reverse order.
struct Workload {
  /// The root's weights that are made before the first unit, and the others.
  Weights early_root;
  Weights late_root;
  std::vector<Weights> units;
  Stage before;
  std::vector<Stage> calls;
  Stage after;
  Fp8Counts fp8_layers;

  /// How many units `Job::recompute` counts.
  int recomputable_units() const;
};

struct Job {
  int ranks = 1;
  /// Ranks in a shard group; it divides `ranks`.
  int shard_size = 1;
  int weight_buffers = 2;
  /// How many of the first recomputable units are recomputed.
  int recompute = 0;
  /// Bytes per element of the compute dtype.
  int width = 4;
  /// Whether half precision is fp16, and not bf16.
  bool fp16 = false;
  bool reduces_in_bf16 = false;
  bool overlaps = true;
  /// Samples that a rank runs at once.
  std::int64_t micro_batch = 1;
  /// Per rank and step. A fraction stands for a short last one.
  double micro_batches = 1;
  /// Whether all of them go through a unit before the next.
  bool by_layer = false;
  /// Whether a model that has the choice takes libtorch's own operations.
  bool plain_layers = false;
  /// As with TANDEM_KERNELS=libtorch.
  bool libtorch_kernels = false;
  /// Sharded fp32 copies of the weights, which count as optimizer state.
  int weight_copies = 0;
  /// Whether the matrices that allow it run in FP8. `width` is then bf16's.
  bool fp8 = false;
  std::int64_t fp8_min_width = kUsualFp8MinWidth;
  /// Whether the master weights and the optimizer's state are in host memory.
  bool offloads = false;
  std::int64_t offload_chunk = kUsualOffloadChunk;
  /// Bytes per element of the master weights, the gradient shards and the optimizer's state.
  int state_width = 4;
  /// Whether an untied embedding and head are units. Empty leaves that to the model.
  std::optional<bool> embedding_units;
  /// Ranks that share out the experts; it divides `shard_size`.
  int expert_size = 1;
  /// Ranks that split each sequence, and so run the same samples; it divides `ranks`.
  int context_size = 1;
  /// Whether Muon updates the matrices of units, and AdamW only the rest.
  bool muon = false;
  /// As `Cluster::has_grouped_mm`.
  bool has_grouped_mm = true;
  /// What this rank's experts get in every layer, as a multiple of their even share. It is at most
  /// `expert_size`.
  double expert_load = 1;

  /// How many micro-batches share a backward.
  double together() const { return by_layer ? micro_batches : 1; }
  /// Samples per rank and step.
  double share() const { return micro_batches * real(micro_batch); }
  /// How many ranks take different samples.
  int data_size() const { return ranks / context_size; }
  /// A rank's tokens of a sequence, with the padding of its last part.
  std::int64_t part_of(std::int64_t length) const {
    return (length + context_size - 1) / context_size;
  }
  bool packs() const { return reduces_in_bf16 && shard_size > 1; }
  bool has_bf16_state() const { return state_width < kFloat; }
  /// Whether backward writes and adds into the gradient shards, with no buffer between.
  bool writes_gradient_shards() const { return shard_size == 1 && !has_bf16_state(); }

  /// Splits a rank's `samples` into micro-batches of at most `most`, or with 0 into one.
  void split(std::int64_t samples, std::int64_t most);
};

/// Where a model's costs were measured.
struct Measurement {
  /// As `World::device_name` has it.
  std::string device;
  bool cuda = false;
  /// "fp32", "bf16", "fp16" or "fp8".
  std::string dtype;
  std::int64_t samples = 1;
  /// Its times include the all-to-alls of that many ranks.
  int expert_size = 1;
};

/// A model, as what it costs in any job.
struct Model {
  /// `cuda` says whose kernels run, since they make different tensors. The result holds for any
  /// `recompute`.
  std::function<Workload(const Job& job, bool cuda)> workload;
  std::int64_t seq_len = 1;
  /// What `Job::plain_layers` is, unless a job is to differ from the model as it was built.
  bool plain_layers = false;
  std::optional<Measurement> measurement;
  /// The same with adapters of `kUsualLoraRank`, if it trains all of its weights and can have them.
  std::shared_ptr<const Model> with_lora;
  /// What `Job::expert_size` has to divide: the experts of a layer, or 1 if it has no choice.
  std::int64_t experts = 1;
  /// What `Job::context_size` has to divide: the query heads, or 1 if it has no choice.
  std::int64_t heads = 1;
};

/// Those that an engine would give its schedule.
ScheduleOptions schedule_options(const Job& job);

/// All parameters, or those that `which` counts.
double count_parameters(const Workload& workload,
                        double (Weights::*which)() const = &Weights::total);
/// Throws if that is absurdly many.
void check_parameter_count(double count);

/// The FLOPs of forward and backward for one sample, without recomputation or masked scores. 0 for
/// a model that was measured.
double flops_per_sample(const Model& model);

/// The passes that the job makes through each of the workload's calls.
std::vector<const Passes*> passes_of_calls(const Workload& workload, const Job& job);

}  // namespace tandem::detail::cost
