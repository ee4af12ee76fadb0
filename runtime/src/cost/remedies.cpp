#include "cost/remedies.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include "cost/candidates.h"
#include "cost/simulator.h"
#include "io/text.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

constexpr int kUsualGpusPerNode = 8;
// The simulator is slow with more, and they hardly change its answer.
constexpr int kMostBuffersTimed = 64;
// A smaller gain is within the error of the predictions.
constexpr double kLeastSpeedup = 1.03;
// These may also make a step faster, which is no reason to name them.
constexpr auto kFlagsOnlyIfNeeded = std::to_array<std::string_view>(
    {"--dtype", "--offload", "--shard-embeddings", "--state-dtype"});

Remedy remedy_for(const Job& old, const Job& job, const Workload& workload,
                  const Command& command) {
  Remedy remedy{.job = job,
                .changes_arithmetic = job.fp8 != old.fp8 || job.state_width != old.state_width,
                .moves_embeddings = job.embedding_units != old.embedding_units};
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

// A job's workloads with even routing, and on its busiest rank.
class RankLoads {
 public:
  RankLoads(const Model& model, const Job& job, const Cluster& cluster)
      : even_(model.workload(job, cluster.cuda)) {
    if (job.expert_size > 1) busiest_ = model.workload(on_busiest_rank(job), cluster.cuda);
  }
  const Workload& even() const { return even_; }
  const Workload& busiest() const { return busiest_ ? *busiest_ : even_; }

 private:
  Workload even_;
  std::optional<Workload> busiest_;
};

// It is not timed.
std::optional<Remedy> remedy_if_it_fits(const Job& old, const Job& job, const RankLoads& loads,
                                        const Cluster& cluster, const Command& command) {
  const auto busiest = sharded_memory(loads.busiest(), job, cluster, training(job));
  if (!busiest.fits(cluster)) return std::nullopt;
  auto remedy = remedy_for(old, job, loads.even(), command);
  remedy.memory = sharded_memory(loads.even(), job, cluster, training(job));
  remedy.busiest_memory = busiest;
  return remedy;
}

enum class NeedlessFlags : std::uint8_t { kLeftOut, kKept };

// For each candidate, the largest micro-batch that fits, and each larger one that does with more
// recomputation.
std::vector<Remedy> fitting_jobs(const Model& model, const Job& job, const Cluster& cluster,
                                 const Command& command, const std::vector<Job>& candidates,
                                 NeedlessFlags needless) {
  std::vector<Remedy> found;
  const auto is_left_out = [&](const Remedy& remedy) {
    return needless == NeedlessFlags::kLeftOut && has_needless_flag(remedy, found);
  };
  const auto keep_if_it_fits = [&](const RankLoads& loads, Job other) {
    auto remedy = remedy_if_it_fits(job, other, loads, cluster, command);
    if (!remedy) return false;
    if (is_left_out(*remedy)) return true;
    found.push_back(std::move(*remedy));
    other.weight_buffers = std::min(other.weight_buffers, kMostBuffersTimed);
    found.back().seconds = simulate_step(loads.even(), other, cluster).seconds;
    return true;
  };
  for (auto other : candidates) {
    // A smaller micro-batch only adds flags, so one that is needless stays so.
    while (!is_left_out(remedy_for(job, other, {}, command))) {
      const RankLoads loads(model, other, cluster);
      if (!state_memory(loads.even(), other, training(other)).fits(cluster)) break;
      if (keep_if_it_fits(loads, other)) break;
      if (const auto fewest = fewest_recomputed(loads.busiest(), other, cluster);
          fewest && *fewest > job.recompute) {
        auto recomputing = other;
        recomputing.recompute = *fewest;
        keep_if_it_fits(loads, recomputing);
      }
      if (!shrink_micro_batch(other, model)) break;
    }
  }
  return found;
}

// Of those that are as fast, or nearly, the simplest comes first.
void sort_best_first(std::vector<Remedy>& remedies) {
  std::ranges::stable_sort(remedies, {}, [](const Remedy& remedy) {
    const auto changes = std::ssize(remedy.changes) + (remedy.changes_arithmetic ? 1 : 0);
    return std::pair(remedy.seconds * (1 + (0.01 * real(changes))), changes);
  });
}

void complete_for_output(Remedy& remedy, const Model& model, const Job& job, const Cluster& cluster,
                         const Command& command) {
  pin_global_batch(remedy, job, command);
  // A plan shows the time, and has checked that so many buffers can be simulated.
  if (const auto& other = remedy.job; command.is_plan && other.weight_buffers > kMostBuffersTimed)
    remedy.seconds = simulate_step(model.workload(other, cluster.cuda), other, cluster).seconds;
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
    const RankLoads loads(model, lean, cluster);
    const auto fewest = fewest_recomputed(loads.busiest(), lean, cluster);
    if (!fewest) continue;
    lean.recompute = std::max(*fewest, job.recompute);
    if (auto remedy = remedy_if_it_fits(job, lean, loads, cluster, command)) return remedy;
  }
  return std::nullopt;
}

}  // namespace

Job on_busiest_rank(Job job) {
  job.expert_load = std::min(2, job.expert_size);
  return job;
}

std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster,
                                  const Command& command) {
  auto found = fitting_jobs(model, job, cluster, command, candidate_jobs(model, job, cluster),
                            NeedlessFlags::kLeftOut);
  sort_best_first(found);
  std::vector<Remedy> remedies;
  for (const auto& remedy : found) {
    const auto is_enough = [&](const Remedy& faster) {
      return std::ranges::includes(remedy.flags, faster.flags);
    };
    if (std::ranges::none_of(remedies, is_enough) && !has_needless_flag(remedy, found))
      remedies.push_back(remedy);
  }
  for (auto& remedy : remedies) complete_for_output(remedy, model, job, cluster, command);
  return remedies;
}

std::vector<Remedy> find_faster_remedies(const Model& model, const Job& job, const Cluster& cluster,
                                         const Command& command, const std::vector<Remedy>& named) {
  if (named.empty()) return {};
  // To keep the search short, the other choices are those of one that is named.
  const auto exact = std::ranges::find(named, false, &Remedy::changes_arithmetic);
  const auto& like = (exact == named.end() ? named.front() : *exact).job;
  const auto choices = [](const Job& each) {
    return std::tie(each.shard_size, each.weight_buffers, each.reduces_in_bf16, each.by_layer,
                    each.plain_layers, each.fp8, each.embedding_units);
  };
  auto candidates = candidate_jobs(model, job, cluster);
  std::erase_if(candidates, [&](const Job& each) { return choices(each) != choices(like); });
  auto found = fitting_jobs(model, job, cluster, command, candidates, NeedlessFlags::kKept);
  sort_best_first(found);

  std::vector<Remedy> faster;
  for (auto& remedy : found) {
    const auto is_as_good = [&](const Remedy& other) {
      return other.seconds <= kLeastSpeedup * remedy.seconds &&
             (remedy.changes_arithmetic || !other.changes_arithmetic);
    };
    if (std::ranges::none_of(named, is_as_good) && std::ranges::none_of(faster, is_as_good))
      faster.push_back(std::move(remedy));
  }
  for (auto& remedy : faster) complete_for_output(remedy, model, job, cluster, command);
  return faster;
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
    const RankLoads loads(model, other, cluster);
    auto remedy = remedy_if_it_fits(job, other, loads, cluster, {});
    if (!remedy) continue;
    remedy->seconds = simulate_step(loads.even(), other, cluster).seconds;
    if (remedy->seconds >= to_beat) continue;
    to_beat = remedy->seconds;
    fastest = std::move(remedy);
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
