#include "cost/advice.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

#include "cost/memory.h"
#include "io/text.h"

namespace tandem::detail::cost {
namespace {

constexpr std::size_t kRemediesShown = 3;

std::string need_text(const MemoryPlan& memory, const Cluster& cluster) {
  std::vector<std::string> parts;
  for (const auto& category : kMemoryCategories) {
    if (memory.*category.bytes > 0)
      parts.push_back(concat(category.label, " ", format_bytes(memory.*category.bytes)));
  }
  const auto host = format_bytes(memory.host);
  if (memory.host > 0 && cluster.memory_is_hosts) parts.push_back("offloaded state " + host);
  return concat("a rank needs ", format_bytes(memory.needed(cluster)), " and has ",
                format_bytes(cluster.memory), ": ", join(parts, ", "),
                memory.host > 0 && !cluster.memory_is_hosts ? "; and " + host + " on the host" : "",
                ".\n");
}

// A running job's cluster has rates that rank the remedies, but may be far from its own.
std::string remedy_line(const Remedy& remedy, const Cluster& cluster, const Command& command) {
  std::vector<std::string> notes = {format_bytes(remedy.memory.needed(cluster))};
  if (remedy.memory.host > 0 && !cluster.memory_is_hosts)
    notes[0] += concat(" and ", format_bytes(remedy.memory.host), " of host memory for each rank");
  if (const double busiest = remedy.busiest_memory.needed(cluster);
      busiest > remedy.memory.needed(cluster))
    notes.push_back(format_bytes(busiest) + " with twice a rank's even share of tokens");
  if (command.is_plan && remedy.seconds > 0)
    notes.push_back(format_fixed(remedy.seconds, 2) + " s a step");
  if (remedy.changes_arithmetic) {
    notes.emplace_back("changes the arithmetic");
  } else if (remedy.moves_embeddings) {
    notes.emplace_back("changes the order of fp32 sums");
  }
  const auto flags = remedy.changes.empty() ? "the same flags" : join(remedy.changes, " ");
  return concat("\n  ", flags, "  (", join(notes, "; "), ")");
}

// It trains something else, so it is named only where nothing else keeps the arithmetic.
std::string lora_text(const Model& model, const Job& job, const Cluster& cluster,
                      const Command& command) {
  if (!model.with_lora) return "";
  auto remedies = find_remedies(*model.with_lora, job, cluster, command);
  if (remedies.empty()) return "";
  auto& changes = remedies[0].changes;
  changes.insert(changes.begin(), concat("--lora-rank ", kUsualLoraRank));
  return "\nTraining only LoRA adapters would fit on these ranks:" +
         remedy_line(remedies[0], cluster, command);
}

// The best few, but the last gives way if all of them would change the arithmetic.
std::vector<Remedy> shown_remedies(std::vector<Remedy> remedies) {
  if (remedies.size() <= kRemediesShown) return remedies;
  const auto exact = std::ranges::find(remedies, false, &Remedy::changes_arithmetic);
  if (exact != remedies.end() && exact >= remedies.begin() + kRemediesShown)
    remedies[kRemediesShown - 1] = *exact;
  remedies.resize(kRemediesShown);
  return remedies;
}

std::string fastest_first(std::vector<Remedy> remedies, const Cluster& cluster,
                          const Command& command) {
  std::ranges::stable_sort(remedies, {}, &Remedy::seconds);
  std::string text;
  for (const auto& remedy : remedies) text += remedy_line(remedy, cluster, command);
  return text;
}

// Only a plan has rates that are good enough to recommend a flag for its speed.
std::string left_out_text(const Model& model, const Job& job, const Cluster& cluster,
                          const Command& command, const std::vector<Remedy>& shown) {
  if (!command.is_plan || shown.empty()) return "";
  const auto faster = find_faster_remedies(model, job, cluster, command, shown);
  return concat(
      "\nThat leaves out FP8, a bf16 state and offloading where the other flags are enough.",
      faster.empty() ? "" : " Faster, with more flags:", fastest_first(faster, cluster, command));
}

}  // namespace

std::string remedies_text(const Model& model, const Job& job, const Cluster& cluster,
                          const Command& command) {
  const auto remedies = shown_remedies(find_remedies(model, job, cluster, command));
  std::string text = remedies.size() > 1 ? "It would fit with any of these, the fastest first:"
                                         : "It would fit with:";
  text += fastest_first(remedies, cluster, command);
  text += left_out_text(model, job, cluster, command, remedies);
  if (!std::ranges::all_of(remedies, &Remedy::changes_arithmetic)) return text;

  if (const auto larger = find_more_ranks(model, job, cluster, command)) {
    text = remedies.empty() ? concat("No flags make it fit on ", job.ranks, " rank(s). It")
                            : text + "\nWith the same arithmetic it";
    text += concat(" would fit on ", larger->job.ranks,
                   " ranks with as much memory each, and:", remedy_line(*larger, cluster, command));
  } else if (remedies.empty()) {
    text = "No flags make it fit on any number of ranks; use shorter samples or a smaller model.";
  }
  return text + lora_text(model, job, cluster, command);
}

std::string faster_text(const Model& model, const Job& job, const Cluster& cluster,
                        const Command& command) {
  const auto faster = find_faster_expert_size(model, job, cluster);
  return faster ? concat("It would be faster with:", remedy_line(*faster, cluster, command), "\n")
                : "";
}

std::string advise(const Model& model, const Job& job, Cluster cluster, const Command& command) {
  const auto memory =
      sharded_memory(model.workload(job, cluster.cuda), job, cluster, training(job));
  auto text = "By the planner, " + need_text(memory, cluster);
  const auto busiest = sharded_memory(model.workload(on_busiest_rank(job), cluster.cuda), job,
                                      cluster, training(job));
  if (memory.fits(cluster) && !busiest.fits(cluster)) {
    text +=
        concat("That is with even routing. A rank whose experts get twice their even share needs ",
               format_bytes(busiest.needed(cluster)), ", and what follows leaves room for that.\n");
  } else if (memory.fits(cluster)) {
    if (job.expert_size > 1)
      text += "That is with even routing; a rank whose experts get more tokens needs more.\n";
    text +=
        "So another process, or something that the planner does not count, takes memory too. What "
        "follows takes the limit to be a tenth below that need.\n";
    cluster.memory = 0.9 * memory.needed(cluster);
  }
  return text + remedies_text(model, job, cluster, command);
}

std::string advise(const Workload& weights, const Job& job, const Cluster& cluster,
                   const Command& command, std::int64_t experts) {
  const auto memory = sharded_memory(weights, job, cluster, training(job));
  const auto text = concat("With ", optimizer_name(job), ", and before any activations, ",
                           need_text(memory, cluster));
  if (!memory.fits(cluster)) {
    const Model model{.workload = [&](const Job& /*job*/, bool /*cuda*/) { return weights; },
                      .experts = experts};
    return concat(text, remedies_text(model, job, cluster, command),
                  "\nActivations come on top of that.");
  }
  std::vector<std::string> changes;
  if (job.recompute < weights.recomputable_units()) changes.emplace_back("--recompute all");
  if (job.by_layer) changes.emplace_back("--accumulate-by batch");
  if (job.micro_batch > 1) changes.push_back(concat("--micro-batch ", (job.micro_batch + 1) / 2));
  auto sharing = job;
  sharing.expert_size = static_cast<int>(std::gcd(experts, job.shard_size));
  if (sharing.expert_size > job.expert_size &&
      sharded_memory(weights, sharing, cluster, training(job)).total() < memory.total())
    changes.push_back(concat("--expert-size ", sharing.expert_size));
  if (!job.offloads && !cluster.memory_is_hosts) {
    auto offloading = job;
    offloading.offloads = true;
    if (const auto with = sharded_memory(weights, offloading, cluster, training(job));
        with.fits(cluster) && with.total() < memory.total()) {
      changes.push_back(concat("--offload optimizer (", format_bytes(with.host),
                               " of host memory for each rank)"));
    }
  }
  if (!job.has_bf16_state()) changes.emplace_back("--state-dtype bf16 (changes the arithmetic)");
  if (changes.empty()) changes.emplace_back("smaller samples, or smaller units");
  return concat(text, "So the activations need more than the other ",
                format_bytes(cluster.memory - memory.needed(cluster)), ". Try ",
                join(changes, " or "),
                ". For exact figures, measure a run that fits with --profile FILE, and run tandem "
                "plan --model FILE.");
}

}  // namespace tandem::detail::cost
