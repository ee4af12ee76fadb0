#include "plan/output.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "cost/advice.h"
#include "io/json.h"
#include "io/text.h"
#include "schedule/fp8_rule.h"

namespace tandem::detail::cost {
namespace {

struct NamedPurpose {
  const char* key;
  const char* label;
  Purpose value;
};

// The first is training with the job's optimizer.
std::array<NamedPurpose, 3> purposes_of(const Job& job) {
  return {{{job.muon ? "muon" : "adamw", optimizer_name(job), training(job)},
           {"sgd", "SGD", Purpose::kSgd},
           {"inference", "inference", Purpose::kInference}}};
}

constexpr double kMiB = 1 << 20;
constexpr double kGiB = 1 << 30;

std::string duration(double seconds) {
  return seconds < 0.1 ? format_fixed(1000 * seconds, 1) + " ms" : format_fixed(seconds, 2) + " s";
}

std::string rate(double per_second, const char* unit) {
  const bool tera = per_second >= 1e12;
  return concat(std::setprecision(4), per_second / (tera ? 1e12 : 1e9), tera ? " T" : " G", unit,
                "/s");
}

std::string count_text(double count) {
  return count < 1e9 ? format_fixed(count / 1e6, 1) + " M" : format_fixed(count / 1e9, 2) + " B";
}

bool has_embedding_units(const Plan& plan) {
  return plan.workload.recomputable_units() < std::ssize(plan.workload.units);
}

// A measured step does not say which of its layers stayed in bf16.
void describe_options(std::ostream& out, const Plan& plan) {
  const auto& job = plan.job;
  if (const auto& layers = plan.workload.fp8_layers; job.fp8 && !plan.model.measurement) {
    out << layers.in_fp8 << " matrices in FP8; " << layers.too_small << " too small and "
        << layers.misshapen << " with widths that are no multiples of " << kFp8Multiple
        << " stay in bf16\n";
  }
  if (job.has_bf16_state() || job.offloads) {
    out << "Master weights and optimizer state " << (job.offloads ? "in host memory, " : "")
        << "in " << plan.request.state_dtype
        << (job.has_bf16_state() ? ", as are the gradient shards\n" : "\n");
  }
}

void describe_groups(std::ostream& out, const Plan& plan) {
  const auto& job = plan.job;
  if (job.context_size > 1) {
    out << "Each sequence is split over " << job.context_size << " ranks, in parts of "
        << job.part_of(plan.model.seq_len) << " tokens\n";
  }
  if (const auto experts = plan.model.experts; experts > 1) {
    out << experts << " experts in a layer, "
        << (job.expert_size > 1 ? concat("shared out among ", job.expert_size, " ranks")
                                : "all computed on each rank")
        << "; routing is assumed to be even\n";
  }
}

void describe_job(std::ostream& out, const Plan& plan) {
  const auto& [request, command, model, workload, job, cluster, step, fewest, model_flops] = plan;
  const double count = count_parameters(workload);
  const double trained = count_parameters(workload, &Weights::trained);
  const double active = count_parameters(workload, &Weights::active);
  out << "Predictions for " << request.model << ": " << count_text(count) << " parameters"
      << (active < count ? ", " + count_text(active) + " active for a token," : "")
      << (trained < count ? " (" + count_text(trained) + " trained)" : "") << " in "
      << workload.recomputable_units() << " layers, " << job.recompute << " recomputed"
      << (has_embedding_units(plan)
              ? concat(", and ", std::ssize(workload.units) - workload.recomputable_units(),
                       " units for embedding and head\n")
              : "\n")
      << job.ranks << " x " << cluster.device << " in shard groups of " << job.shard_size << ", "
      << job.weight_buffers << " weight buffers, " << request.dtype << " compute, "
      << request.reduce_dtype << " reductions" << (job.overlaps ? "" : ", no overlap") << '\n'
      << format_fixed(std::ceil(job.micro_batches), 0) << " micro-batch(es) of " << job.micro_batch
      << (model.measurement ? " samples" : concat(" x ", model.seq_len, " tokens"))
      << (job.context_size > 1 ? " per group and step" : " per rank and step")
      << (job.by_layer ? ", layer by layer" : "") << (job.plain_layers ? ", plain layers" : "")
      << (job.libtorch_kernels ? ", libtorch's kernels\n" : "\n");
  describe_options(out, plan);
  describe_groups(out, plan);
  out << "Assumed per rank: " << format_bytes(cluster.memory) << " and ";
  if (const auto& measured = model.measurement) {
    out << "the times measured on " << measured->device << " with " << measured->samples
        << " samples\n";
  } else {
    out << rate(cluster.flops, "FLOP") << " sustained"
        << (job.fp8 ? ", " + rate(cluster.flops * cluster.fp8_gain, "FLOP") + " in FP8\n" : "\n");
  }
  out << "Assumed links: " << rate(cluster.intra_bandwidth, "B") << " per rank inside a node of "
      << cluster.ranks_per_node << ", " << rate(cluster.inter_bandwidth, "B")
      << " per node between nodes"
      << (job.offloads ? ", " + rate(cluster.host_bandwidth, "B") + " each way to the host\n"
                       : "\n");
}

bool peaks_at_start(const Plan& plan, Purpose purpose) {
  return step_memory(plan.workload, plan.job, plan.cluster, purpose).total() <
         plan.memory(purpose).total();
}

void tabulate_memory(std::ostream& out, const Plan& plan) {
  const bool large = plan.memory(training(plan.job)).total() >= 10 * kGiB;
  const auto number = [&](double bytes) {
    return large ? format_fixed(bytes / kGiB, 2) : format_fixed(bytes / kMiB, 1);
  };
  // The categories are a step's, even where building the model takes more.
  const auto row = [&](const std::string& label, const auto& cell, bool of_a_step = true) {
    out << std::left << std::setw(22) << label << std::right;
    for (const bool sharded : {true, false}) {
      for (const auto& purpose : purposes_of(plan.job)) {
        const auto memory = sharded && of_a_step
                                ? step_memory(plan.workload, plan.job, plan.cluster, purpose.value)
                                : plan.memory(purpose.value, sharded);
        out << ' ' << std::setw(9) << cell(memory, purpose.label);
      }
      out << (sharded ? "  " : "\n");
    }
  };
  out << std::setw(52) << "Tandem" << std::setw(32) << "plain data parallelism" << '\n';
  row(large ? "Memory per rank, GiB" : "Memory per rank, MiB",
      [](const MemoryPlan&, const char* purpose) { return purpose; });
  for (const auto& category : kMemoryCategories) {
    row(concat("  ", category.label),
        [&](const MemoryPlan& memory, const char*) { return number(memory.*category.bytes); });
  }
  const auto total = [&](const MemoryPlan& memory, const char*) { return number(memory.total()); };
  row("  total", total);
  if (std::ranges::any_of(purposes_of(plan.job),
                          [&](const auto& each) { return peaks_at_start(plan, each.value); }))
    row("  peak, with building", total, false);
  if (plan.job.offloads)
    row("  and on the host",
        [&](const MemoryPlan& memory, const char*) { return number(memory.host); });
  const auto fits = [&](const MemoryPlan& memory, const char*) {
    return memory.fits(plan.cluster) ? "yes" : "no";
  };
  row("  fits", fits, false);
}

MemoryPlan busiest_memory(const Plan& plan) {
  return plan.memory_with_load(on_busiest_rank(plan.job).expert_load);
}

void describe_uneven_routing(std::ostream& out, const Plan& plan) {
  const auto most = plan.most_expert_load();
  if (!most) return;
  const auto busiest = busiest_memory(plan);
  const bool has_room = busiest.fits(plan.cluster);
  if (!has_room)
    out << "But it fits only with " << (*most > 1 ? "fairly " : "") << "even routing. ";
  out << "A rank whose experts get twice their even share in every layer needs "
      << format_bytes(busiest.needed(plan.cluster));
  if (*most >= plan.job.expert_size) {
    out << "; any routing fits";
  } else if (*most > 1) {
    out << "; up to " << format_fixed(*most, 1) << " times that share fits";
  }
  out << ".\n";
  if (!has_room && plan.fewest_recomputed)
    out << "Use --recompute " << *plan.fewest_recomputed << " to leave room for such a rank.\n";
}

// A job that fits needs them if not even recomputation leaves room for its busiest rank.
bool needs_remedies(const Plan& plan) {
  return !plan.memory(training(plan.job)).fits(plan.cluster) ||
         (!plan.fewest_recomputed && !busiest_memory(plan).fits(plan.cluster));
}

void give_verdict(std::ostream& out, const Plan& plan) {
  const auto memory = plan.memory(training(plan.job));
  out << "Training with " << optimizer_name(plan.job) << " is predicted "
      << (memory.fits(plan.cluster) ? "" : "not ")
      << "to fit: " << format_bytes(memory.needed(plan.cluster)) << " of "
      << format_bytes(plan.cluster.memory) << ", with " << format_bytes(memory.tensors())
      << " of tensors.\n";
  describe_uneven_routing(out, plan);
  if (peaks_at_start(plan, training(plan.job)))
    out << "That is while the model is built, with a part of it whole in fp32.\n";
  if (plan.job.offloads) {
    out << "Offloaded state takes " << format_bytes(memory.host)
        << " of host memory for each rank, and "
        << format_bytes(plan.host_bytes_by_node(training(plan.job))) << " on a node.\n";
  }
  const char* room =
      plan.has_uneven_loads() ? ", with room for twice a rank's even share of tokens" : "";
  if (plan.fewest_recomputed) {
    out << "The fewest recomputed layers that fit" << room << ": " << *plan.fewest_recomputed
        << ".\n";
  } else {
    out << "No number of recomputed layers fits" << room << ".\n";
  }
  if (!needs_remedies(plan)) {
    out << faster_text(plan.model, plan.job, plan.cluster, plan.command);
  } else {
    out << remedies_text(plan.model, plan.job, plan.cluster, plan.command) << '\n';
  }
}

void describe_step(std::ostream& out, const Plan& plan) {
  const auto& step = plan.step;
  out << "Sent per rank and step: " << format_bytes(step.sent()) << " (gathers "
      << format_bytes(step.gathered) << ", reductions " << format_bytes(step.reduced)
      << ", sums across groups " << format_bytes(step.summed)
      << (step.all_to_all > 0 ? ", all-to-alls " + format_bytes(step.all_to_all) : "")
      << ")\n  plain data parallelism would send " << format_bytes(plan.sent_if_replicated())
      << '\n';
  if (step.sent_by_node > 0)
    out << "  a node sends " << format_bytes(step.sent_by_node) << " to other nodes\n";
  out << "Predicted step: " << duration(step.seconds) << ", "
      << format_fixed(plan.tokens_per_second(), 0)
      << (plan.model.measurement ? " samples/s" : " tokens/s")
      << (plan.model.experts > 1 || plan.job.context_size > 1
              ? ", " + format_fixed(plan.tokens_per_second() / plan.job.ranks, 0) + " for each rank"
              : "")
      << "\n  compute " << duration(step.compute_seconds) << ", communication "
      << duration(step.communication_seconds) << ", of which " << duration(step.exposed_seconds())
      << " is exposed\n";
  if (step.all_to_all_seconds > 0)
    out << "  all-to-alls take " << duration(step.all_to_all_seconds)
        << ", and compute waits for them\n";
  if (plan.job.muon) {
    const double cost = plan.muon_cost();
    out << "  the update takes " << duration(step.update_seconds) << "; Muon makes the step "
        << format_fixed(100 * std::abs(cost), 1) << (cost < 0 ? "% shorter" : "% longer")
        << " than AdamW does\n";
  }
  if (plan.job.offloads) {
    out << "  offloaded state: " << format_bytes(step.uploaded)
        << " each way, for which compute waits " << duration(step.offload_seconds) << '\n';
  }
}

OrderedJson memory_json(const Plan& plan, bool sharded) {
  OrderedJson json;
  for (const auto& purpose : purposes_of(plan.job)) {
    const auto memory = plan.memory(purpose.value, sharded);
    auto& entry = json[purpose.key];
    for (const auto& category : kMemoryCategories)
      entry[category.key] = std::llround(memory.*category.bytes);
    entry["peak_bytes"] = std::llround(memory.tensors());
    entry["total_bytes"] = std::llround(memory.total());
    entry["host_bytes"] = std::llround(memory.host);
    entry["fits"] = memory.fits(plan.cluster);
  }
  return json;
}

OrderedJson remedies_json(std::vector<Remedy> remedies) {
  std::ranges::stable_sort(remedies, {}, &Remedy::seconds);
  auto json = OrderedJson::array();
  for (const auto& remedy : remedies) {
    json.push_back({{"flags", join(remedy.changes, " ")},
                    {"changes_arithmetic", remedy.changes_arithmetic},
                    {"total_bytes", std::llround(remedy.memory.total())},
                    {"host_bytes", std::llround(remedy.memory.host)},
                    {"step_seconds", remedy.seconds}});
  }
  return json;
}

OrderedJson fp8_json(const Plan& plan) {
  if (!plan.job.fp8 || plan.model.measurement) return {};
  const auto& layers = plan.workload.fp8_layers;
  return {
      {"in_fp8", layers.in_fp8}, {"too_small", layers.too_small}, {"misshapen", layers.misshapen}};
}

}  // namespace

std::string plan_text(const Plan& plan) {
  std::ostringstream out;
  describe_job(out, plan);
  tabulate_memory(out << '\n', plan);
  give_verdict(out << '\n', plan);
  describe_step(out << '\n', plan);
  return out.str();
}

std::string plan_json(const Plan& plan) {
  const auto& [request, command, model, workload, job, cluster, step, fewest, model_flops] = plan;
  const auto memory = plan.memory(training(plan.job));
  const auto most_load = plan.most_expert_load();
  const auto remedies =
      needs_remedies(plan) ? find_remedies(model, job, cluster, command) : std::vector<Remedy>();
  const OrderedJson json = {
      {"kind", "prediction"},
      {"peak_bytes", std::llround(memory.tensors())},
      {"total_bytes", std::llround(memory.total())},
      {"host_bytes", std::llround(memory.host)},
      {"host_bytes_by_node", std::llround(plan.host_bytes_by_node(training(plan.job)))},
      {"fits", memory.fits(cluster)},
      {"fewest_recomputed", fewest ? OrderedJson(*fewest) : OrderedJson()},
      {"most_expert_load", most_load ? OrderedJson(*most_load) : OrderedJson()},
      {"remedies", remedies_json(remedies)},
      {"faster_remedies",
       remedies_json(find_faster_remedies(model, job, cluster, command, remedies))},
      {"step_seconds", step.seconds},
      {"compute_seconds", step.compute_seconds},
      {"communication_seconds", step.communication_seconds},
      {"exposed_seconds", step.exposed_seconds()},
      {"offload_seconds", step.offload_seconds},
      {"all_to_all_seconds", step.all_to_all_seconds},
      {"update_seconds", step.update_seconds},
      {"muon_cost", job.muon ? OrderedJson(plan.muon_cost()) : OrderedJson()},
      {"tokens_per_second", plan.tokens_per_second()},
      {"parameters", std::llround(count_parameters(workload))},
      {"trained_parameters", std::llround(count_parameters(workload, &Weights::trained))},
      {"active_parameters", std::llround(count_parameters(workload, &Weights::active))},
      {"embedding_units", has_embedding_units(plan)},
      {"fp8_layers", fp8_json(plan)},
      {"model_flops", model_flops},
      {"computed_flops", step.flops},
      {"sent_bytes",
       {{"total", std::llround(step.sent())},
        {"gathers", std::llround(step.gathered)},
        {"reductions", std::llround(step.reduced)},
        {"replica_sums", std::llround(step.summed)},
        {"all_to_alls", std::llround(step.all_to_all)},
        {"by_node", std::llround(step.sent_by_node)},
        {"data_parallel", std::llround(plan.sent_if_replicated())}}},
      {"memory", memory_json(plan, true)},
      {"data_parallel_memory", memory_json(plan, false)},
      {"job",
       {{"model", request.model},
        {"ranks", job.ranks},
        {"seq_len", model.seq_len},
        {"micro_batch", job.micro_batch},
        {"global_batch", request.global_batch.value_or(0)},
        {"dtype", request.dtype},
        {"recompute", job.recompute},
        {"weight_buffers", job.weight_buffers},
        {"shard_size", job.shard_size},
        {"reduce_dtype", request.reduce_dtype},
        {"plain_layers", request.plain_layers},
        {"accumulate_by", request.accumulate_by},
        {"overlap", job.overlaps},
        {"kernels", request.kernels},
        {"lora_rank", request.lora_rank},
        {"lora_targets", request.lora_targets},
        {"freeze", request.freeze},
        {"fp8_min_width", job.fp8_min_width},
        {"offload", request.offload},
        {"state_dtype", request.state_dtype},
        {"shard_embeddings", request.shard_embeddings},
        {"expert_size", job.expert_size},
        {"context_size", job.context_size},
        {"optimizer", request.optimizer},
        {"routing", model.experts > 1 ? OrderedJson("even") : OrderedJson()}}},
      {"cluster",
       {{"device", cluster.device},
        {"flops", cluster.flops},
        {"memory", std::llround(cluster.memory)},
        {"memory_bandwidth", cluster.memory_bandwidth},  // null if infinite
        {"ranks_per_node", cluster.ranks_per_node},
        {"intra_bandwidth", cluster.intra_bandwidth},
        {"inter_bandwidth", cluster.inter_bandwidth},
        {"fp8_flops",
         cluster.has_fp8 ? OrderedJson(cluster.flops * cluster.fp8_gain) : OrderedJson()},
        {"grouped_flops", cluster.flops * cluster.grouped_gain},
        {"host_bandwidth", cluster.host_bandwidth},
        {"latency", cluster.latency}}}};
  return dump_json(json, 2) + '\n';
}

}  // namespace tandem::detail::cost
