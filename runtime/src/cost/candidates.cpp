#include "cost/candidates.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "io/divisors.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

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

}  // namespace

std::vector<int> group_sizes(std::int64_t count, int ranks) {
  std::vector<int> sizes;
  for (const auto size : divisors_of(std::gcd(count, ranks))) {
    if (size <= kMostRanksTried) sizes.push_back(static_cast<int>(size));
  }
  return sizes;
}

std::vector<Job> leaner_jobs(const Job& job) {
  std::vector<Job> jobs = {job};
  also_try(jobs, &Job::shard_size, job.ranks);
  also_try(jobs, &Job::weight_buffers, 2);
  also_try(jobs, &Job::reduces_in_bf16, false);
  also_try(jobs, &Job::by_layer, false);
  also_try(jobs, &Job::plain_layers, false);
  return jobs;
}

void also_try_other_units(std::vector<Job>& jobs, const Model& model, const Cluster& cluster) {
  const auto units = model.workload(jobs[0], cluster.cuda).units.size();
  for (const bool are_units : {true, false}) {
    auto other = jobs[0];
    other.embedding_units = are_units;
    if (model.workload(other, cluster.cuda).units.size() != units)
      also_try(jobs, &Job::embedding_units, other.embedding_units);
  }
}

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

}  // namespace tandem::detail::cost
