#include "cost/advice.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <set>
#include <utility>

#include "cost/memory.h"
#include "cost/simulator.h"
#include "io/text.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

constexpr std::size_t kRemediesShown = 3;
constexpr int kMostRanksTried = 1 << 16;
// The simulator is slow with more, and they hardly change its answer.
constexpr int kMostBuffersTimed = 64;

// `job`, and `job` with each set of its choices that cost memory taken back. The last has none
// left.
std::vector<Job> leaner_jobs(const Job& job) {
  std::vector<Job> jobs = {job};
  const auto take_back = [&]<typename Value>(Value Job::* choice, Value lean) {
    if (job.*choice == lean) return;
    for (std::size_t i = 0, count = jobs.size(); i < count; ++i) {
      auto other = jobs[i];
      other.*choice = lean;
      jobs.push_back(other);
    }
  };
  take_back(&Job::shard_size, job.ranks);
  take_back(&Job::weight_buffers, 2);
  take_back(&Job::reduces_in_bf16, false);
  take_back(&Job::by_layer, false);
  take_back(&Job::plain_layers, false);
  return jobs;
}

std::vector<std::string> changes_between(const Job& old, const Job& job, int units) {
  std::vector<std::string> changes;
  const auto note = [&](bool differs, const auto&... words) {
    if (differs) changes.push_back(concat(words...));
  };
  note(job.recompute != old.recompute, "--recompute ",
       job.recompute < units ? concat(job.recompute) : "all");
  note(job.micro_batch != old.micro_batch, "--micro-batch ", job.micro_batch);
  note(job.shard_size == job.ranks && old.shard_size != old.ranks, "--shard-size 0");
  note(job.weight_buffers != old.weight_buffers, "--weight-buffers ", job.weight_buffers);
  note(job.reduces_in_bf16 != old.reduces_in_bf16, "--reduce-dtype fp32");
  note(job.by_layer != old.by_layer, "--accumulate-by batch");
  note(job.plain_layers != old.plain_layers, "without --plain-layers");
  return changes;
}

// Whether `remedy` changes every flag that `other` does.
bool goes_as_far(const Remedy& remedy, const Remedy& other) {
  const auto flags = [](const Remedy& each) {
    std::set<std::string> names;
    for (const auto& change : each.changes) names.insert(change.substr(0, change.rfind(' ')));
    return names;
  };
  return std::ranges::includes(flags(remedy), flags(other));
}

int unit_count(const Workload& workload) { return static_cast<int>(workload.units.size()); }

std::string memory_text(const MemoryPlan& memory) {
  std::vector<std::string> parts;
  for (const auto& category : kMemoryCategories) {
    if (memory.*category.bytes > 0)
      parts.push_back(concat(category.label, " ", format_bytes(memory.*category.bytes)));
  }
  return join(parts, ", ");
}

std::string remedy_line(const Remedy& remedy) {
  const auto flags = remedy.changes.empty() ? "the same flags" : join(remedy.changes, " ");
  return concat("\n  ", flags, "  (", format_bytes(remedy.bytes), ")");
}

// It trains something else, so it is named only where nothing else helps.
std::string lora_text(const Model& model, const Job& job, const Cluster& cluster) {
  if (!model.with_lora) return "";
  auto remedies = find_remedies(*model.with_lora, job, cluster);
  if (remedies.empty()) return "";
  auto& changes = remedies[0].changes;
  changes.insert(changes.begin(), concat("--lora-rank ", kUsualLoraRank));
  return "\nTraining only LoRA adapters would fit on these ranks:" + remedy_line(remedies[0]);
}

std::string remedies_text(const Model& model, const Job& job, const Cluster& cluster) {
  auto remedies = find_remedies(model, job, cluster);
  if (remedies.size() > kRemediesShown) remedies.resize(kRemediesShown);
  if (!remedies.empty()) {
    std::string text = remedies.size() > 1 ? "It would fit with any of these, the fastest first:"
                                           : "It would fit with:";
    for (const auto& remedy : remedies) text += remedy_line(remedy);
    return text;
  }
  if (const auto larger = find_more_ranks(model, job, cluster)) {
    return concat("No flags make it fit on ", job.ranks, " rank(s). It would fit on ",
                  larger->job.ranks, " with as much memory each, and:", remedy_line(*larger),
                  lora_text(model, job, cluster));
  }
  return "No flags make it fit on any number of ranks; use shorter samples or a smaller model." +
         lora_text(model, job, cluster);
}

}  // namespace

std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster) {
  std::vector<Remedy> found;
  const auto keep_if_it_fits = [&](const Workload& workload, Job other) {
    const auto memory = sharded_memory(workload, other, cluster, Purpose::kAdamW);
    if (!memory.fits(cluster)) return false;
    found.push_back({other, changes_between(job, other, unit_count(workload)), memory.total()});
    other.weight_buffers = std::min(other.weight_buffers, kMostBuffersTimed);
    found.back().seconds = simulate_step(workload, other, cluster).seconds;
    return true;
  };
  // For each, the largest micro-batch that fits with more recomputation, and the largest without.
  for (auto other : leaner_jobs(job)) {
    for (bool may_recompute = true;;) {
      const auto workload = model.workload(other, cluster.cuda);
      if (keep_if_it_fits(workload, other)) break;
      if (const auto fewest = fewest_recomputed(workload, other, cluster);
          may_recompute && fewest && *fewest > job.recompute) {
        auto recomputing = other;
        recomputing.recompute = *fewest;
        may_recompute = !keep_if_it_fits(workload, recomputing);
      }
      if (other.micro_batch == 1) break;
      other.split(std::llround(job.share()), (other.micro_batch + 1) / 2);
    }
  }
  // Of those that are as fast, or nearly, the simplest comes first.
  std::ranges::stable_sort(found, {}, [](const Remedy& remedy) {
    return std::pair(remedy.seconds * (1 + (0.01 * real(std::ssize(remedy.changes)))),
                     remedy.changes.size());
  });
  std::vector<Remedy> remedies;
  for (auto& remedy : found) {
    const auto is_enough = [&](const Remedy& faster) { return goes_as_far(remedy, faster); };
    if (std::ranges::none_of(remedies, is_enough)) remedies.push_back(std::move(remedy));
  }
  return remedies;
}

std::optional<Remedy> find_more_ranks(const Model& model, const Job& job, const Cluster& cluster) {
  auto lean = leaner_jobs(job).back();
  lean.split(std::llround(job.share()), 1);
  while (2 * lean.ranks <= kMostRanksTried) {
    lean.shard_size = lean.ranks *= 2;
    const auto workload = model.workload(lean, cluster.cuda);
    const auto fewest = fewest_recomputed(workload, lean, cluster);
    if (!fewest) continue;
    lean.recompute = std::max(*fewest, job.recompute);
    const auto memory = sharded_memory(workload, lean, cluster, Purpose::kAdamW);
    if (!memory.fits(cluster)) continue;
    Remedy remedy{lean, changes_between(job, lean, unit_count(workload)), memory.total()};
    if (const auto batch = std::llround(job.share()) * job.ranks; batch % lean.ranks != 0)
      remedy.changes.push_back(concat("--global-batch ", round_up(batch, lean.ranks)));
    return remedy;
  }
  return std::nullopt;
}

std::string advise(const Model& model, const Job& job, Cluster cluster) {
  const auto memory =
      sharded_memory(model.workload(job, cluster.cuda), job, cluster, Purpose::kAdamW);
  auto text = concat("By the planner, a rank needs ", format_bytes(memory.total()), " and has ",
                     format_bytes(cluster.memory), ": ", memory_text(memory), ".\n");
  if (memory.fits(cluster)) {
    text +=
        "So another process, or something that the planner does not count, takes memory too. What "
        "follows takes the limit to be a tenth below that need.\n";
    cluster.memory = 0.9 * memory.total();
  }
  return text + remedies_text(model, job, cluster);
}

std::string advise(const Workload& weights, const Job& job, const Cluster& cluster) {
  const auto memory = sharded_memory(weights, job, cluster, Purpose::kAdamW);
  const auto text =
      concat("With AdamW, and before any activations, a rank needs ", format_bytes(memory.total()),
             " and has ", format_bytes(cluster.memory), ": ", memory_text(memory), ".\n");
  if (!memory.fits(cluster)) {
    const Model model{[&](const Job& /*job*/, bool /*cuda*/) { return weights; }};
    return concat(text, remedies_text(model, job, cluster), "\nActivations come on top of that.");
  }
  std::vector<std::string> changes;
  if (job.recompute < unit_count(weights)) changes.emplace_back("--recompute all");
  if (job.by_layer) changes.emplace_back("--accumulate-by batch");
  if (job.micro_batch > 1) changes.push_back(concat("--micro-batch ", (job.micro_batch + 1) / 2));
  if (changes.empty()) changes.emplace_back("smaller samples, or smaller units");
  return concat(text, "So the activations need more than the other ",
                format_bytes(cluster.memory - memory.total()), ". Try ", join(changes, " or "),
                ". For exact figures, measure a run that fits with --profile FILE, and run tandem "
                "plan --model FILE.");
}

}  // namespace tandem::detail::cost
