#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cost/cluster.h"
#include "cost/workload.h"

// The jobs that the search for remedies tries.
namespace tandem::detail::cost {

constexpr int kMostRanksTried = 1 << 16;

/// Adds a copy of each job with `choice` set to `value`, unless the first has that already.
template <typename Value>
void also_try(std::vector<Job>& jobs, Value Job::* choice, Value value) {
  if (jobs[0].*choice == value) return;
  for (std::size_t i = 0, count = jobs.size(); i < count; ++i) {
    auto other = jobs[i];
    other.*choice = value;
    jobs.push_back(other);
  }
}

/// The sizes of groups among `ranks` that share out `count` experts or heads, from 1 up.
std::vector<int> group_sizes(std::int64_t count, int ranks = 0);

/// `job`, and `job` with each set of its choices that cost memory taken back. The last has none
/// left.
std::vector<Job> leaner_jobs(const Job& job);

/// Adds copies with the embedding and the head where the first job does not have them, if the model
/// has that choice.
void also_try_other_units(std::vector<Job>& jobs, const Model& model, const Cluster& cluster);

/// The leaner jobs, with each set of the options that shrink the state or move it.
std::vector<Job> candidate_jobs(const Model& model, const Job& job, const Cluster& cluster);

std::int64_t global_batch(const Job& job);

/// Halves the micro-batch, or splits its one sequence over more ranks. False if it can do neither.
bool shrink_micro_batch(Job& job, const Model& model);

}  // namespace tandem::detail::cost
