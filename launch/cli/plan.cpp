#include "plan.h"

#include <CLI/CLI.hpp>
#include <memory>
#include <string>
#include <vector>

#include "tandem/tool.h"
#include "tandem/train/flag_parser.h"

namespace tandem::cli {
namespace {

using tool::PlanRequest;

constexpr int kMostRanks = 1 << 20;
constexpr int kMostLayers = 1'000'000;
constexpr std::int64_t kMostCount = 1'000'000'000;
constexpr std::int64_t kMostLoraRank = 65536;

template <typename Target, typename Number>
CLI::Option* add_number(CLI::App& command, const std::string& flag, Target& target, Number least,
                        Number most, const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    target = train::parse_number(flag, text, least, most);
  };
  return command.add_option_function<std::string>(flag, store, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X");
}

void add_layers(CLI::App& command, const std::string& flag, int& target, int least,
                const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    target = train::parse_count_or_all(flag, text, least).value_or(kMostLayers);
  };
  command.add_option_function<std::string>(flag, store, help)->type_name("N|all");
}

void add_job(CLI::App& command, PlanRequest& request) {
  command
      .add_option("--model", request.model,
                  "A preset (" + tool::preset_names() +
                      "), a config.json, a model's folder or cached name, a list of operations, or "
                      "a step that "
                      "--profile has measured")
      ->required();
  add_number(command, "--ranks", request.ranks, 1, kMostRanks, "Of the job (default: 1)");
  add_number(command, "--seq-len", request.seq_len, std::int64_t{1}, kMostCount,
             "Tokens in a sequence (default: 128)");
  add_number(command, "--micro-batch", request.micro_batch, std::int64_t{0}, kMostCount,
             "Sequences that a rank runs at once (default: its whole share)");
  add_number(command, "--global-batch", request.global_batch, std::int64_t{1}, kMostCount,
             "Sequences in a step (default: one micro-batch per rank, or else the trainer's)");
  add_layers(command, "--recompute", request.recompute, 0,
             "Recompute the first N layers in backward (default: 0)");
  add_layers(command, "--weight-buffers", request.weight_buffers, 2,
             "Layers that are gathered at once (default: 2)");
  add_number(command, "--shard-size", request.shard_size, 0, kMostRanks,
             "Shard inside groups of N ranks (default: all)");
  command.add_option("--reduce-dtype", request.reduce_dtype, "Of gradients on the wire")
      ->check(CLI::IsMember({"fp32", "bf16"}));
  command
      .add_option("--shard-embeddings", request.shard_embeddings,
                  "Make units of an untied embedding and head; auto does where that saves memory")
      ->check(CLI::IsMember({"auto", "on", "off"}));
  command.add_flag("--plain-layers", request.plain_layers, "With libtorch's own operations");
  command.add_option("--accumulate-by", request.accumulate_by, "The order of the micro-batches")
      ->check(CLI::IsMember({"batch", "layer"}));
  command
      .add_option("--kernels", request.kernels,
                  "Inside the fused layers (default: as TANDEM_KERNELS says)")
      ->check(CLI::IsMember({"tandem", "libtorch"}));
  command.add_flag("--no-overlap", request.no_overlap, "Compute waits for each collective");
}

void add_groups_and_optimizer(CLI::App& command, PlanRequest& request) {
  add_number(command, "--expert-size", request.expert_size, 1, kMostRanks,
             "Share each layer's experts out among N ranks (default: 1)");
  add_number(command, "--context-size", request.context_size, 1, kMostRanks,
             "Split each sequence over N ranks, which count as one in the batches (default: 1)");
  add_number(command, "--aux-loss", request.aux_loss, 0.0, 1e6,
             "The weight of the experts' balancing loss; 0 for none (default: the model's own)");
  command
      .add_option("--optimizer", request.optimizer,
                  "muon leaves AdamW all but the blocks' matrices")
      ->check(CLI::IsMember({"adamw", "muon"}));
}

void add_precision(CLI::App& command, PlanRequest& request) {
  command
      .add_option("--dtype", request.dtype,
                  "Of forward and backward; auto is bf16 with --gpu, else fp32")
      ->check(CLI::IsMember({"auto", "fp32", "bf16", "fp16", "fp8"}));
  add_number(command, "--fp8-min-width", request.fp8_min_width, std::int64_t{0}, kMostCount,
             "With --dtype fp8, narrower layers stay in bf16 (default: " +
                 std::to_string(tool::usual_fp8_min_width()) + ")");
  command
      .add_option("--offload", request.offload,
                  "optimizer keeps the master weights and the optimizer's state in host memory")
      ->check(CLI::IsMember({"none", "optimizer"}));
  command
      .add_option("--state-dtype", request.state_dtype,
                  "Of the master weights, gradients and optimizer state")
      ->check(CLI::IsMember({"fp32", "bf16"}));
}

void add_tuning(CLI::App& command, PlanRequest& request) {
  add_number(command, "--lora-rank", request.lora_rank, std::int64_t{0}, kMostLoraRank,
             "Train LoRA adapters of this rank, and freeze all else (default: 0, for none)");
  const auto patterns = [&](const char* flag, std::vector<std::string>& target, const char* help) {
    return command.add_option(flag, target, help)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
        ->allow_extra_args(false);
  };
  patterns("--lora-targets", request.lora_targets,
           "The linear layers that get an adapter (default: the blocks' *_proj)")
      ->delimiter(',')
      ->type_name("PATTERN,...");
  patterns("--freeze", request.freeze, "Parameters that do not train; it may be repeated")
      ->type_name("PATTERN");
}

void add_cluster(CLI::App& command, PlanRequest& request) {
  command
      .add_option("--gpu", request.gpu,
                  tool::gpu_names() + " (default: CPUs, with this host's memory)")
      ->check([](const std::string& name) { return name.empty() ? "the name is empty" : ""; });
  add_number(command, "--ranks-per-node", request.ranks_per_node, 1, kMostRanks,
             "Consecutive ranks that share a node (default: 8 GPUs, or all CPU ranks)");
  const auto memory = [&](const std::string& text) {
    request.memory = static_cast<double>(train::parse_size("--memory", text));
  };
  command.add_option_function<std::string>("--memory", memory, "Of each rank, such as 48GiB")
      ->type_name("SIZE");
  const auto rate = [&](const char* flag, std::optional<double>& target, const char* help) {
    add_number(command, flag, target, 1e3, 1e20, help);
  };
  rate("--flops", request.flops,
       "Operations per second that a rank's matrix products sustain, such as 6e10");
  rate("--memory-bandwidth", request.memory_bandwidth,
       "Bytes per second, for kernels other than matrix products (on CPUs they are free)");
  rate("--intra-bandwidth", request.intra_bandwidth,
       "Bytes per second that a rank can send inside its node");
  rate("--inter-bandwidth", request.inter_bandwidth,
       "Bytes per second that a whole node can send to others");
  rate("--host-bandwidth", request.host_bandwidth,
       "Bytes per second that a rank copies from host memory, and as many to it, for --offload");
  add_number(command, "--latency", request.latency, 0.0, 10.0,
             "Seconds that a collective takes for each peer");
}

}  // namespace

void add_plan_command(CLI::App& app) {
  auto* command = app.add_subcommand("plan", "Predict the memory and step time of a job");
  command->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  const auto request = std::make_shared<PlanRequest>();
  add_job(*command, *request);
  add_groups_and_optimizer(*command, *request);
  add_precision(*command, *request);
  add_tuning(*command, *request);
  add_cluster(*command, *request);
  command->add_flag("--json", request->json, "Print JSON");
  command->callback([=] { tool::print_plan(*request); });
}

}  // namespace tandem::cli
