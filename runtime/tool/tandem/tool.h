#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tandem/world.h"

// The commands of the `tandem` tool. This header is not installed, and any release may change it.
//
// Commands print to the standard output and throw Error on bad input. Those that return a number
// return the exit status. All but the doctor run in one process, without MPI.
namespace tandem::tool {

/// The settings of `tandem plan`; `--help` says what they mean.
struct PlanRequest {
  std::string model;
  int ranks = 1;
  std::optional<std::int64_t> seq_len;
  std::int64_t micro_batch = 0;
  std::optional<std::int64_t> global_batch;
  std::string dtype = "auto";
  int recompute = 0;
  int weight_buffers = 2;
  int shard_size = 0;
  std::string reduce_dtype = "fp32";
  bool no_overlap = false;
  bool plain_layers = false;
  std::string accumulate_by = "batch";
  /// "tandem" or "libtorch"; empty goes by TANDEM_KERNELS.
  std::string kernels;

  /// Empty for CPUs.
  std::string gpu;
  std::optional<int> ranks_per_node;
  std::optional<double> flops;
  std::optional<double> memory;
  std::optional<double> memory_bandwidth;
  std::optional<double> intra_bandwidth;
  std::optional<double> inter_bandwidth;
  std::optional<double> latency;

  bool json = false;

  /// 0 for none.
  std::int64_t lora_rank = 0;
  std::vector<std::string> lora_targets;
  std::vector<std::string> freeze;

  std::optional<std::int64_t> fp8_min_width;
  std::string offload = "none";
  std::string state_dtype = "fp32";
  std::string shard_embeddings = "auto";
  std::optional<double> host_bandwidth;

  int expert_size = 1;
  int context_size = 1;
  std::string optimizer = "adamw";
  /// Empty for the model's own coefficient.
  std::optional<double> aux_loss;
};

/// `tandem plan`. Throws if the settings contradict each other.
void print_plan(const PlanRequest& request);
/// What --model and --gpu take, as lists for the help.
std::string preset_names();
std::string gpu_names();
/// The default of --fp8-min-width, for the help.
std::int64_t usual_fp8_min_width();

// `tandem checkpoint`. A path is a checkpoint, a folder of them, or a trainer's --out folder.

struct ExportRequest {
  /// Empty for one named after the step.
  std::string folder;
  /// "fp32", "bf16" or "fp16".
  std::string dtype = "fp32";
  /// Empty for the only one.
  std::string engine;
  /// Where the frozen weights are; empty for where the run read them.
  std::string base;
  /// The run's best checkpoint, in place of its newest.
  bool best = false;
  /// "separate" or "stacked".
  std::string experts = "separate";
};

void inspect_checkpoint(const std::string& path);
/// Returns 1 if any is damaged.
int verify_checkpoints(const std::string& path);
void export_checkpoint(const std::string& path, const ExportRequest& request);

/// `tandem report`: draws the run in `folder` as the page `to`, by default report.html in there.
/// It replaces no file but an earlier report.
void write_report(const std::string& folder, const std::string& to);

/// `tandem kernels`: checks them on this host's first GPU, and times them on `tokens` rows. Returns
/// 1 if one does not compile or fails its check.
int check_and_time_kernels(std::int64_t tokens);
/// `tandem kernels --compile`, for architectures such as "sm_90". Needs no GPU.
void compile_kernels(const std::vector<std::string>& architectures);

struct DoctorRequest {
  /// Where checkpoints will go.
  std::string folder = ".";
  WorldOptions world = {.timeout = std::chrono::seconds(40)};
};

/// `tandem doctor`. Returns 1 if a check failed. All ranks call it, inside tandem::run.
int run_doctor(const DoctorRequest& request);

}  // namespace tandem::tool
