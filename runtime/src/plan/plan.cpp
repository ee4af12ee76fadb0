#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <ranges>
#include <system_error>
#include <utility>
#include <vector>

#include "io/divisors.h"
#include "io/environment.h"
#include "io/text.h"
#include "models/cost_files.h"
#include "plan/output.h"
#include "tandem/models/costs.h"
#include "tandem/models/hub_cache.h"
#include "tandem/models/model_source.h"

namespace tandem::detail::cost {
namespace {

using tool::PlanRequest;

constexpr std::int64_t kUsualSeqLen = 128;
// Bytes are printed as 64-bit integers.
constexpr double kMostBytes = 4e18;
// At each call, the schedule looks through all buffers for each unit that it prefetches.
constexpr double kMostSearches = 1e8;

// A measured step cannot tell what other code, shapes or kernels would have cost.
void check_as_measured(const PlanRequest& request, const Measurement& measured) {
  const auto refuse = [&](bool is_given, const std::string& flag) {
    if (!is_given) return;
    throw Error(flag, " does not apply to '", request.model, "', a step that was measured in ",
                measured.dtype, " on ", measured.device, "; leave it out, or measure again");
  };
  refuse(request.dtype != "auto" && request.dtype != measured.dtype, "--dtype " + request.dtype);
  refuse(request.fp8_min_width.has_value(), "--fp8-min-width");
  refuse(request.seq_len.has_value(), "--seq-len");
  refuse(request.accumulate_by == "layer", "--accumulate-by layer");
  refuse(request.expert_size > 1 && request.expert_size != measured.expert_size,
         concat("--expert-size ", request.expert_size));
  refuse(request.context_size > 1, "--context-size");
  refuse(request.flops.has_value(), "--flops");
  refuse(!request.kernels.empty(), "--kernels");
}

void check_listed_sizes(const PlanRequest& request, const Model& model) {
  const auto check = [&](const char* flag, int size, std::int64_t count, const char* what,
                         int ranks) {
    if (const auto common = std::gcd<std::int64_t>(count, ranks); common % size != 0) {
      throw Error(flag, " is ", size, ", but it must divide ", ranks, " ranks and the ", what,
                  " in '", request.model, "'; use ", divisors_text(common));
    }
  };
  check("--expert-size", request.expert_size, model.experts, "experts",
        request.shard_size > 0 ? request.shard_size : request.ranks);
  check("--context-size", request.context_size, model.heads, "query heads", request.ranks);
}

// A plan needs no weights, so of a name at Hugging Face the cache need hold only the config.json.
models::DecoderConfig config_of(const std::string& name) {
  std::error_code absent;
  const auto cached =
      std::filesystem::exists(name, absent) ? std::nullopt : models::find_in_hub_cache(name);
  return models::find_model(cached ? (*cached / "config.json").string() : name).config;
}

models::EmbeddingUnits embedding_units_of(const PlanRequest& request) {
  if (request.shard_embeddings == "auto") return models::EmbeddingUnits::kAuto;
  return request.shard_embeddings == "on" ? models::EmbeddingUnits::kAlways
                                          : models::EmbeddingUnits::kNever;
}

// The decoder's config, as the request has it train.
models::DecoderConfig checked_config(const PlanRequest& request) {
  auto config = config_of(request.model);
  models::check_parallel_sizes(
      config, {request.ranks, request.shard_size, request.expert_size, request.context_size});
  if (request.aux_loss && config.num_experts == 0)
    throw Error("--aux-loss balances experts, and '", request.model, "' has none; leave it out");
  config.router_aux_loss_coef = request.aux_loss.value_or(config.router_aux_loss_coef);
  return config;
}

Model model_of(const PlanRequest& request) {
  const auto seq_len = request.seq_len.value_or(kUsualSeqLen);
  const models::Tuning tuning = {.lora_rank = request.lora_rank,
                                 .lora_targets = request.lora_targets,
                                 .freeze = request.freeze};
  if (!models::is_costs_file(request.model)) {
    const auto layers = request.plain_layers ? models::Layers::kPlain : models::Layers::kFused;
    return *models::decoder_costs(checked_config(request), seq_len, layers, tuning,
                                  embedding_units_of(request))
                .model;
  }
  auto model = *models::read_costs(request.model, seq_len).model;
  const auto refuse = [&](bool is_given, const char* flag) {
    if (!is_given) return;
    throw Error(flag, " is a choice of the decoder, and '", request.model,
                "' has its own operations; leave it out");
  };
  refuse(request.plain_layers, "--plain-layers");
  refuse(request.shard_embeddings != "auto", "--shard-embeddings");
  refuse(request.aux_loss.has_value(), "--aux-loss");
  refuse(tuning.lora_rank > 0, "--lora-rank");
  refuse(!tuning.lora_targets.empty(), "--lora-targets");
  refuse(!tuning.freeze.empty(), "--freeze");
  if (model.measurement) {
    check_as_measured(request, *model.measurement);
  } else {
    check_listed_sizes(request, model);
  }
  return model;
}

// Unless the request says otherwise, a measured step goes on as it was measured.
void settle_defaults(PlanRequest& request, const Model& model) {
  if (const auto& measured = model.measurement) {
    request.dtype = measured->dtype;
    request.expert_size = measured->expert_size;
    if (request.micro_batch == 0 && !request.global_batch) request.micro_batch = measured->samples;
    if (measured->cuda && request.gpu.empty()) {
      const Gpu* gpu = find_gpu(measured->device);
      if (gpu == nullptr) {
        throw Error("the step was measured on ", measured->device,
                    ", which the planner does not know; pass the nearest --gpu, and --memory");
      }
      request.gpu = gpu->name;
    }
  }
  if (request.dtype == "auto") request.dtype = request.gpu.empty() ? "fp32" : "bf16";
  if (request.kernels.empty())
    request.kernels = environment_variable("TANDEM_KERNELS") == "libtorch" ? "libtorch" : "tandem";
}

void check_fp8(const PlanRequest& request, const Cluster& cluster) {
  if (request.dtype != "fp8") {
    if (request.fp8_min_width)
      throw Error("--fp8-min-width needs --dtype fp8, but that is ", request.dtype);
    return;
  }
  if (request.plain_layers) {
    throw Error(
        "--dtype fp8 needs Tandem's layers, and --plain-layers takes libtorch's; leave one out");
  }
  if (cluster.cuda && !cluster.has_fp8) {
    auto with_fp8 =
        known_gpus() | std::views::filter(&Gpu::has_fp8) | std::views::transform(&Gpu::name);
    throw Error("--dtype is fp8, but --gpu ", request.gpu,
                " has no FP8; use --dtype bf16, or one of ",
                join(std::vector(with_fp8.begin(), with_fp8.end()), ", "));
  }
}

// As the trainer does, but one of the two batches is enough.
std::int64_t global_batch_of(const PlanRequest& request, const Model& model) {
  const std::int64_t ranks = request.ranks / request.context_size;
  const auto usual = request.micro_batch > 0 ? request.micro_batch : (24 + ranks - 1) / ranks;
  const auto batch = request.global_batch.value_or(usual * ranks);
  if (const auto share = batch / ranks; batch % ranks != 0) {
    const auto least_context_size = request.ranks / std::gcd<std::int64_t>(batch, request.ranks);
    throw Error("--global-batch ", batch, " is not a multiple of ", ranks,
                request.context_size > 1 ? " groups that split a sequence" : " ranks", "; use ",
                share > 0 ? concat(share * ranks, " or ") : "", (share + 1) * ranks,
                model.heads % least_context_size == 0
                    ? concat(", or --context-size ", least_context_size)
                    : "");
  }
  return batch;
}

Cluster preset_cluster(const PlanRequest& request) {
  if (request.gpu.empty())
    return cpu_cluster(std::min(request.ranks_per_node.value_or(request.ranks), request.ranks));
  for (const auto& gpu : known_gpus()) {
    if (gpu.name == request.gpu)
      return gpu_cluster(gpu, request.dtype != "fp32", request.ranks_per_node.value_or(8));
  }
  throw Error("--gpu is '", request.gpu, "'; use one of ", tool::gpu_names(),
              ". For another GPU, take the nearest and set --flops and --memory");
}

Cluster cluster_of(const PlanRequest& request) {
  auto cluster = preset_cluster(request);
  if (request.inter_bandwidth && request.gpu.empty() && !request.ranks_per_node) {
    throw Error(
        "--inter-bandwidth would have no effect, since CPU ranks are taken to share one node; add "
        "--ranks-per-node");
  }
  cluster.flops = request.flops.value_or(cluster.flops);
  cluster.memory = request.memory.value_or(cluster.memory);
  cluster.memory_bandwidth = request.memory_bandwidth.value_or(cluster.memory_bandwidth);
  cluster.intra_bandwidth = request.intra_bandwidth.value_or(cluster.intra_bandwidth);
  cluster.inter_bandwidth = request.inter_bandwidth.value_or(cluster.inter_bandwidth);
  cluster.host_bandwidth = request.host_bandwidth.value_or(cluster.host_bandwidth);
  cluster.latency = request.latency.value_or(cluster.latency);
  return cluster;
}

Job job_of(const PlanRequest& request, std::int64_t global_batch) {
  const int shard_size = request.shard_size > 0 ? request.shard_size : request.ranks;
  if (request.ranks % shard_size != 0) {
    throw Error("--shard-size ", shard_size, " does not divide ", request.ranks,
                " ranks; use a divisor, or 0 for all");
  }
  if (const int size = request.expert_size; shard_size % size != 0) {
    throw Error("the experts are shared out among ", size,
                " ranks, which does not divide a shard group of ", shard_size,
                "; use a multiple of ", size, " for --ranks and --shard-size");
  }
  Job job{.ranks = request.ranks,
          .shard_size = shard_size,
          .weight_buffers = request.weight_buffers,
          .recompute = request.recompute,
          .width = request.dtype == "fp32" ? 4 : 2,
          .fp16 = request.dtype == "fp16",
          .reduces_in_bf16 = request.reduce_dtype == "bf16",
          .overlaps = !request.no_overlap,
          .by_layer = request.accumulate_by == "layer",
          .plain_layers = request.plain_layers,
          .libtorch_kernels = request.kernels == "libtorch",
          .fp8 = request.dtype == "fp8",
          .fp8_min_width = request.fp8_min_width.value_or(kUsualFp8MinWidth),
          .offloads = request.offload == "optimizer",
          .state_width = request.state_dtype == "fp32" ? 4 : 2,
          .expert_size = request.expert_size,
          .context_size = request.context_size,
          .muon = request.optimizer == "muon"};
  job.split(global_batch / job.data_size(), request.micro_batch);
  return job;
}

// CPU ranks share this host's memory, unless the request gives theirs.
Command command_of(const PlanRequest& request) {
  return {.is_plan = true,
          .fixes_global_batch = request.global_batch.has_value(),
          .fixes_memory = request.memory || !request.gpu.empty(),
          .has_shard_size = request.shard_size > 0,
          .has_fp8_min_width = request.fp8_min_width.has_value(),
          .has_micro_batch = request.micro_batch > 0};
}

void check_muon(const Plan& plan, const std::string& name) {
  if (!plan.job.muon || count_parameters(plan.workload, &Weights::in_matrices) > 0) return;
  throw Error("--optimizer is muon, but '", name, "' has no trained matrix in a unit; use adamw",
              plan.model.measurement ? ", or measure the step again" : "");
}

void limit_to_layers(Job& job, const Workload& workload) {
  const auto layers = static_cast<int>(workload.units.size());
  job.recompute = std::min(job.recompute, workload.recomputable_units());
  job.weight_buffers = std::min(job.weight_buffers, std::max(layers, 2));
  if (const auto most = static_cast<int>(std::sqrt(kMostSearches / std::max(layers, 1)));
      job.weight_buffers > most) {
    throw Error("--weight-buffers comes to ", job.weight_buffers, ", but for ", layers,
                " layers the planner simulates up to ", most);
  }
}

}  // namespace

double Plan::muon_cost() const {
  auto with_adamw = job;
  with_adamw.muon = false;
  return (step.seconds / simulate_step(workload, with_adamw, cluster).seconds) - 1;
}

MemoryPlan Plan::memory(Purpose purpose, bool sharded) const {
  return sharded ? sharded_memory(workload, job, cluster, purpose)
                 : replicated_memory(workload, job, cluster, purpose);
}

MemoryPlan Plan::memory_with_load(double expert_load) const {
  auto loaded = job;
  loaded.expert_load = expert_load;
  return sharded_memory(model.workload(loaded, cluster.cuda), loaded, cluster, training(job));
}

std::optional<double> Plan::most_expert_load() const {
  if (!has_uneven_loads() || !memory(training(job)).fits(cluster)) return std::nullopt;
  const auto tenths = std::views::iota(10, (10 * job.expert_size) + 1);
  const auto fitting = std::ranges::partition_point(
      tenths, [&](int load) { return memory_with_load(load / 10.0).fits(cluster); });
  return *std::ranges::prev(fitting) / 10.0;
}

double Plan::sent_if_replicated() const {
  const double width = job.reduces_in_bf16 ? 2 : 4;
  return 2 * width * count_parameters(workload, &Weights::trained) * (job.ranks - 1) / job.ranks;
}

double Plan::host_bytes_by_node(Purpose purpose) const {
  return memory(purpose).host * std::min(cluster.ranks_per_node, job.ranks);
}

double Plan::tokens_per_second() const {
  return real(request.global_batch.value_or(0)) * real(model.seq_len) / step.seconds;
}

Plan make_plan(PlanRequest request) {
  Plan plan{.model = model_of(request)};
  settle_defaults(request, plan.model);
  plan.command = command_of(request);
  const auto global_batch = global_batch_of(request, plan.model);
  request.global_batch = global_batch;
  plan.job = job_of(request, global_batch);
  plan.cluster = cluster_of(request);
  plan.job.has_grouped_mm = plan.cluster.has_grouped_mm;
  check_fp8(request, plan.cluster);
  plan.workload = plan.model.workload(plan.job, plan.cluster.cuda);
  check_muon(plan, request.model);
  limit_to_layers(plan.job, plan.workload);

  plan.step = simulate_step(plan.workload, plan.job, plan.cluster);
  const double most =
      std::max({plan.memory(Purpose::kAdamW, false).total(), plan.memory(Purpose::kAdamW).total(),
                plan.step.sent(), plan.step.sent_by_node, plan.step.uploaded});
  if (most > kMostBytes) {
    throw Error("this job would hold or send ", most, " bytes, and the planner counts up to ",
                kMostBytes, "; lower --seq-len, --micro-batch or --global-batch");
  }
  plan.fewest_recomputed = fewest_recomputed(
      plan.model.workload(on_busiest_rank(plan.job), plan.cluster.cuda), plan.job, plan.cluster);
  plan.model_flops = flops_per_sample(plan.model) * real(global_batch / plan.job.data_size()) /
                     plan.job.context_size;
  plan.request = std::move(request);
  return plan;
}

}  // namespace tandem::detail::cost

namespace tandem::tool {

void print_plan(const PlanRequest& request) {
  const auto plan = detail::cost::make_plan(request);
  std::cout << (request.json ? detail::cost::plan_json(plan) : detail::cost::plan_text(plan));
}

std::string preset_names() { return models::preset_names(); }

std::int64_t usual_fp8_min_width() { return detail::cost::kUsualFp8MinWidth; }

std::string gpu_names() {
  return detail::join(detail::known_gpus() | std::views::transform(&detail::Gpu::name), ", ");
}

}  // namespace tandem::tool
