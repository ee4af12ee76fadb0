#include "cost/remedies.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>

#include "cost/simulator.h"
#include "io/divisors.h"
#include "io/text.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

constexpr int kMostRanksTried = 1 << 16;
constexpr int kUsualGpusPerNode = 8;
// The simulator is slow with more, and they hardly change its answer.
constexpr int kMostBuffersTimed = 64;
// A smaller gain is within the error of the predictions.
constexpr double kLeastSpeedup = 1.03;
// These may also make a step faster, which is no reason to name them.
constexpr auto kFlagsOnlyIfNeeded = std::to_array<std::string_view>(
    {"--dtype", "--offload", "--shard-embeddings", "--state-dtype"});

// Adds a copy of each job with `choice` set to `value`, unless the first has that already.
template <typename Value>
void also_try(std::vector<Job>& jobs, Value Job::* choice, Value value) {
  if (jobs[0].*choice == value) return;
  for (std::size_t i = 0, count = jobs.size(); i < count; ++i) {
    auto other = jobs[i];
    other.*choice = value;
    jobs.push_back(other);
  }
}

// The sizes of groups among `ranks` that share out `count` experts or heads, from 1 up.
std::vector<int> group_sizes(std::int64_t count, int ranks = 0) {
  std::vector<int> sizes;
  for (const auto size : divisors_of(std::gcd(count, ranks))) {
    if (size <= kMostRanksTried) sizes.push_back(static_cast<int>(size));
  }
  return sizes;
}

// `job`, and `job` with each set of its choices that cost memory taken back. The last has none
// left.
std::vector<Job> leaner_jobs(const Job& job) {
  std::vector<Job> jobs = {job};
  also_try(jobs, &Job::shard_size, job.ranks);
  also_try(jobs, &Job::weight_buffers, 2);
  also_try(jobs, &Job::reduces_in_bf16, false);
  also_try(jobs, &Job::by_layer, false);
  also_try(jobs, &Job::plain_layers, false);
  return jobs;
}

// Adds copies with the embedding and the head where the first job does not have them, if the model
// has that choice.
void also_try_other_units(std::vector<Job>& jobs, const Model& model, const Cluster& cluster) {
  const auto units = model.workload(jobs[0], cluster.cuda).units.size();
  for (const bool are_units : {true, false}) {
    auto other = jobs[0];
    other.embedding_units = are_units;
    if (model.workload(other, cluster.cuda).units.size() != units)
      also_try(jobs, &Job::embedding_units, other.embedding_units);
  }
}

bool gains_fp8_layers(const Model& model, Job job, const Cluster& cluster) {
  if (!cluster.has_fp8 || job.width != kBFloat16 || job.fp16) return false;
  job.fp8 = true;
  job.plain_layers = false;
  return model.workload(job, cluster.cuda).fp8_layers.in_fp8 > 0;
}

// Adds copies with the expert sizes that send no token, that send none out of a node, and that
// have the smallest buffers.
void also_try_expert_sizes(std::vector<Job>& jobs, const Model& model, const Cluster& cluster) {
  for (std::size_t i = 0, count = jobs.size(); i < count; ++i) {
    auto other = jobs[i];
    const auto largest = std::gcd(model.experts, other.shard_size);
    for (const auto size :
         std::set<std::int64_t>{1, std::gcd(largest, cluster.ranks_per_node), largest}) {
      other.expert_size = static_cast<int>(size);
      if (other.expert_size != jobs[0].expert_size) jobs.push_back(other);
    }
  }
}

// Those, with each set of the options that shrink the state or move it.
std::vector<Job> candidate_jobs(const Model& model, const Job& job, const Cluster& cluster) {
  auto jobs = leaner_jobs(job);
  also_try(jobs, &Job::offloads, true);
  also_try(jobs, &Job::state_width, 2);
  // A measured step has the dtype and the units that it had.
  if (model.measurement) return jobs;
  // FP8 has smaller buffers than bf16, but a compute shard.
  if (job.fp8 || gains_fp8_layers(model, job, cluster)) also_try(jobs, &Job::fp8, !job.fp8);
  std::erase_if(jobs, [](const Job& each) { return each.fp8 && each.plain_layers; });
  also_try_other_units(jobs, model, cluster);
  also_try_expert_sizes(jobs, model, cluster);
  return jobs;
}

std::int64_t global_batch(const Job& job) { return std::llround(job.share()) * job.data_size(); }

// Halves the micro-batch, or splits its one sequence over more ranks. False if it can do neither.
bool shrink_micro_batch(Job& job, const Model& model) {
  const auto samples = global_batch(job);
  if (job.micro_batch == 1) {
    const auto sizes = group_sizes(model.heads, job.ranks);
    const auto next = std::ranges::find_if(sizes, [&](int size) {
      return size > job.context_size && samples % (job.ranks / size) == 0;
    });
    if (next == sizes.end()) return false;
    job.context_size = *next;
  }
  job.split(samples / job.data_size(), (job.micro_batch + 1) / 2);
  return true;
}

Remedy remedy_for(const Job& old, const Job& job, const Workload& workload,
                  const MemoryPlan& memory, const Command& command) {
  Remedy remedy{.job = job,
                .changes_arithmetic = job.fp8 != old.fp8 || job.state_width != old.state_width,
                .moves_embeddings = job.embedding_units != old.embedding_units,
                .memory = memory};
  const auto note = [&](bool differs, const auto&... words) {
    if (!differs) return;
    const auto& change = remedy.changes.emplace_back(concat(words...));
    const auto start = change.find("--");
    remedy.flags.insert(change.substr(start, change.find(' ', start) - start));
  };
  note(job.ranks != old.ranks && command.is_plan, "--ranks ", job.ranks);
  note(job.expert_size != old.expert_size, "--expert-size ", job.expert_size);
  note(job.context_size != old.context_size, "--context-size ", job.context_size);
  note(job.offloads != old.offloads, "--offload optimizer");
  note(job.state_width != old.state_width, "--state-dtype bf16");
  note(job.fp8 != old.fp8, "--dtype ", job.fp8 ? "fp8" : "bf16");
  note(remedy.moves_embeddings, "--shard-embeddings ", job.embedding_units == true ? "on" : "off");
  note(job.recompute != old.recompute, "--recompute ",
       job.recompute < workload.recomputable_units() ? concat(job.recompute) : "all");
  // A command without the flag runs a whole share at once, and a share grows with the context size.
  note(job.micro_batch != old.micro_batch ||
           (!command.has_micro_batch && old.micro_batches == 1 && job.micro_batches > 1),
       "--micro-batch ", job.micro_batch);
  note(job.shard_size != old.shard_size && (command.has_shard_size || old.shard_size != old.ranks),
       "--shard-size 0");
  note(job.weight_buffers != old.weight_buffers, "--weight-buffers ", job.weight_buffers);
  note(job.reduces_in_bf16 != old.reduces_in_bf16, "--reduce-dtype fp32");
  note(job.by_layer != old.by_layer, "--accumulate-by batch");
  note(job.plain_layers != old.plain_layers, "without --plain-layers");
  note(old.fp8 && !job.fp8 && command.has_fp8_min_width, "without --fp8-min-width");
  return remedy;
}

// Names the global batch, unless the command would come to it anyway.
void pin_global_batch(Remedy& remedy, const Job& old, const Command& command) {
  const auto& job = remedy.job;
  const bool is_split_anew =
      job.micro_batch != old.micro_batch || job.data_size() != old.data_size();
  if (global_batch(job) != global_batch(old) || (is_split_anew && !command.fixes_global_batch))
    remedy.changes.push_back(concat("--global-batch ", global_batch(job)));
}

// Whether one of `others` fits with only some of `remedy`'s flags, and without one that is to be
// named only if it is needed.
bool has_needless_flag(const Remedy& remedy, const std::vector<Remedy>& others) {
  return std::ranges::any_of(kFlagsOnlyIfNeeded, [&](std::string_view flag) {
    auto rest = remedy.flags;
    return rest.erase(std::string(flag)) > 0 &&
           std::ranges::any_of(others, [&](const Remedy& other) {
             return std::ranges::includes(rest, other.flags);
           });
  });
}

// For each candidate, the largest micro-batch that fits, and each larger one that does with more
// recomputation.
std::vector<Remedy> fitting_jobs(const Model& model, const Job& job, const Cluster& cluster,
                                 const Command& command) {
  std::vector<Remedy> found;
  const auto keep_if_it_fits = [&](const Workload& workload, Job other) {
    const auto memory = sharded_memory(workload, other, cluster, training(other));
    if (!memory.fits(cluster)) return false;
    auto remedy = remedy_for(job, other, workload, memory, command);
    if (has_needless_flag(remedy, found)) return true;
    found.push_back(std::move(remedy));
    other.weight_buffers = std::min(other.weight_buffers, kMostBuffersTimed);
    found.back().seconds = simulate_step(workload, other, cluster).seconds;
    return true;
  };
  for (auto other : candidate_jobs(model, job, cluster)) {
    // A smaller micro-batch only adds flags, so one that is needless stays so.
    while (!has_needless_flag(remedy_for(job, other, {}, {}, command), found)) {
      const auto workload = model.workload(other, cluster.cuda);
      if (!state_memory(workload, other, training(other)).fits(cluster)) break;
      if (keep_if_it_fits(workload, other)) break;
      if (const auto fewest = fewest_recomputed(workload, other, cluster);
          fewest && *fewest > job.recompute) {
        auto recomputing = other;
        recomputing.recompute = *fewest;
        keep_if_it_fits(workload, recomputing);
      }
      if (!shrink_micro_batch(other, model)) break;
    }
  }
  return found;
}

// A trainer on one node may use only some of its GPUs.
int ranks_in_a_node(const Job& job, const Cluster& cluster, const Command& command) {
  if (!cluster.cuda) return 1;
  const bool is_known = command.is_plan || job.ranks > cluster.ranks_per_node;
  return is_known ? cluster.ranks_per_node : std::max(cluster.ranks_per_node, kUsualGpusPerNode);
}

struct GroupSizes {
  int expert;
  int context;
};

// The job's own, then larger expert sizes, and then larger context sizes with the expert size that
// their ranks allow anyway.
std::vector<GroupSizes> growing_sizes(const Model& model, const Job& job) {
  std::vector<GroupSizes> all = {{job.expert_size, job.context_size}};
  for (const int size : group_sizes(model.experts)) {
    if (size > job.expert_size) all.push_back({size, job.context_size});
  }
  for (const int size : group_sizes(model.heads)) {
    const auto expert = std::gcd(model.experts, std::lcm(size, job.expert_size));
    if (size > job.context_size) all.push_back({static_cast<int>(expert), size});
  }
  return all;
}

// The leanest job on `ranks` ranks, with the least of other units and offloading that makes it fit.
std::optional<Remedy> fitting_job_on(int ranks, GroupSizes sizes, const Model& model,
                                     const Job& job, Cluster cluster, const Command& command) {
  if (cluster.cuda) {
    cluster.host_memory *= real(std::min(job.ranks, cluster.ranks_per_node)) /
                           std::min(ranks, ranks_in_a_node(job, cluster, command));
  }
  std::vector<Job> jobs = {leaner_jobs(job).back()};
  jobs[0].shard_size = jobs[0].ranks = ranks;
  jobs[0].expert_size = sizes.expert;
  jobs[0].context_size = sizes.context;
  const int data_size = jobs[0].data_size();
  jobs[0].split(round_up(global_batch(job), data_size) / data_size, 1);
  also_try_other_units(jobs, model, cluster);
  also_try(jobs, &Job::offloads, true);
  for (auto& lean : jobs) {
    const auto workload = model.workload(lean, cluster.cuda);
    const auto fewest = fewest_recomputed(workload, lean, cluster);
    if (!fewest) continue;
    lean.recompute = std::max(*fewest, job.recompute);
    const auto memory = sharded_memory(workload, lean, cluster, training(lean));
    if (memory.fits(cluster)) return remedy_for(job, lean, workload, memory, command);
  }
  return std::nullopt;
}

}  // namespace

std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster,
                                  const Command& command) {
  auto found = fitting_jobs(model, job, cluster, command);
  // Of those that are as fast, or nearly, the simplest comes first.
  std::ranges::stable_sort(found, {}, [](const Remedy& remedy) {
    const auto changes = std::ssize(remedy.changes) + (remedy.changes_arithmetic ? 1 : 0);
    return std::pair(remedy.seconds * (1 + (0.01 * real(changes))), changes);
  });
  std::vector<Remedy> remedies;
  for (const auto& remedy : found) {
    const auto is_enough = [&](const Remedy& faster) {
      return std::ranges::includes(remedy.flags, faster.flags);
    };
    if (std::ranges::none_of(remedies, is_enough) && !has_needless_flag(remedy, found))
      remedies.push_back(remedy);
  }
  for (auto& remedy : remedies) {
    pin_global_batch(remedy, job, command);
    // A plan shows the time, and has checked that so many buffers can be simulated.
    if (const auto& other = remedy.job; command.is_plan && other.weight_buffers > kMostBuffersTimed)
      remedy.seconds = simulate_step(model.workload(other, cluster.cuda), other, cluster).seconds;
  }
  return remedies;
}

std::optional<Remedy> find_faster_expert_size(const Model& model, const Job& job,
                                              const Cluster& cluster) {
  const auto sizes = group_sizes(model.experts, job.shard_size);
  if (sizes.size() == 1) return std::nullopt;
  std::optional<Remedy> fastest;
  double to_beat =
      simulate_step(model.workload(job, cluster.cuda), job, cluster).seconds / kLeastSpeedup;
  for (auto other = job; const int size : sizes) {
    other.expert_size = size;
    const auto workload = model.workload(other, cluster.cuda);
    const auto memory = sharded_memory(workload, other, cluster, training(other));
    const double seconds = simulate_step(workload, other, cluster).seconds;
    if (seconds >= to_beat || !memory.fits(cluster)) continue;
    fastest = remedy_for(job, other, workload, memory, {});
    fastest->seconds = to_beat = seconds;
  }
  return fastest;
}

std::optional<Remedy> find_more_ranks(const Model& model, const Job& job, const Cluster& cluster,
                                      const Command& command) {
  const int node = ranks_in_a_node(job, cluster, command);
  std::optional<Remedy> remedy;
  for (const auto sizes : growing_sizes(model, job)) {
    std::vector<int> counts;
    const int most = remedy ? remedy->job.ranks - 1 : kMostRanksTried;
    for (int ranks = job.ranks + 1; ranks <= most; ++ranks) {
      if ((ranks < node || ranks % node == 0) && ranks % sizes.expert == 0 &&
          ranks % sizes.context == 0)
        counts.push_back(ranks);
    }
    const auto job_on = [&](int ranks) {
      return fitting_job_on(ranks, sizes, model, job, cluster, command);
    };
    // From two ranks on, a rank's need only falls with more of them.
    if (counts.empty() || !job_on(counts.back())) continue;
    remedy =
        job_on(*std::ranges::partition_point(counts, [&](int ranks) { return !job_on(ranks); }));
  }
  if (!remedy) return std::nullopt;
  pin_global_batch(*remedy, job, command);
  if (!command.fixes_memory)
    remedy->changes.push_back(concat("--memory ", std::llround(cluster.memory)));
  return remedy;
}

}  // namespace tandem::detail::cost
