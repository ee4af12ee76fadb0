#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tandem/train/flag_parser.h"
#include "tandem/world.h"

namespace tandem::train {

/// The settings that all trainers have. `--help` says what they mean. What a program puts here
/// before it reads the command line is its default.
struct Flags {
  std::int64_t steps = 200;
  /// If set, it takes the place of `steps`.
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> global_batch;
  /// Without `global_batch`, a step has this many samples, rounded up to a multiple of the ranks
  /// over `context_size`; or as many as before, in a run that resumes.
  std::int64_t default_batch = 32;
  std::int64_t micro_batch = 0;
  /// "batch" or "layer"; see `add_accumulation_flag`.
  std::string accumulate_by = "batch";
  /// Unset, it is 0.001.
  std::optional<double> lr;
  std::optional<double> min_lr;
  std::string schedule = "cosine";
  std::optional<std::int64_t> warmup;
  double weight_decay = 0.1;
  double clip = 1;
  /// The decay of the weights' moving average; 0 for no average.
  double ema = 0;
  bool no_ema_warmup = false;
  std::int64_t seed = 0;
  bool no_shuffle = false;
  bool deterministic = false;

  /// "auto", "fp32", "bf16", "fp16", or "fp8", which is bf16 with `EngineOptions::fp8`.
  std::string dtype = "auto";
  /// How many of the first layers are recomputed.
  std::int64_t recompute = 0;
  /// 0 for one for each unit.
  int weight_buffers = 2;
  int shard_size = 0;
  std::string reduce_dtype = "fp32";
  bool no_overlap = false;
  bool register_buffers = false;
  bool no_share_buffers = false;
  std::int64_t memory_budget = 0;
  WorldOptions world;

  std::int64_t eval_every = 0;
  /// 0 for all.
  std::int64_t eval_batches = 0;
  bool eval_only = false;
  std::string out;
  std::int64_t save_every = 1000;
  /// 0 for all.
  std::optional<int> keep;
  bool no_save = false;
  bool allow_changes = false;
  bool rollback = false;
  std::string export_to;
  std::string export_dtype = "fp32";
  std::string trace;
  std::int64_t trace_steps = 3;
  std::string profile;
  /// "auto", "bar" or "lines".
  std::string progress = "auto";

  /// Of the schedule "wsd". Unset, it is a fifth of all steps.
  std::optional<std::int64_t> decay_steps;
  bool keep_best = false;
  /// See `add_freeze_flag`.
  std::vector<std::string> freeze;
  /// See `add_lora_flags`. 0 for no adapters.
  std::int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::string export_adapter;

  /// Unset, it is that of `EngineOptions`.
  std::optional<std::int64_t> fp8_min_width;
  /// "none" or "optimizer".
  std::string offload = "none";
  /// "fp32" or "bf16".
  std::string state_dtype = "fp32";

  /// "adamw" or "muon".
  std::string optimizer = "adamw";
  /// See `add_expert_flags`.
  int expert_size = 1;
  /// Unset, it is the model's own coefficient.
  std::optional<double> aux_loss;
  /// "separate" or "stacked".
  std::string export_experts = "separate";
  /// See `add_context_flag`.
  int context_size = 1;

  /// Whether --out holds a checkpoint. Local.
  bool resumes() const;
};

/// Adds a flag for each setting, unless the program has added its own of that name. Local.
void add_flags(FlagParser& parser, Flags& flags);

/// Adds --accumulate-by, for a program that calls `Trainer::fit_by_layer`. Local.
void add_accumulation_flag(FlagParser& parser, Flags& flags);

/// Adds --freeze, for a program that builds its model with `flags.freeze`. Local.
void add_freeze_flag(FlagParser& parser, Flags& flags);

/// Adds --lora-rank, --lora-alpha, --lora-targets and --export-adapter, for a program that builds
/// its model with `tuning(flags)` or `lora_options(flags)` of setup.h. Local.
void add_lora_flags(FlagParser& parser, Flags& flags);

/// Adds --expert-size, --aux-loss and --export-experts, for a program whose model may have experts,
/// and whose loss heeds `flags.aux_loss`. Local.
void add_expert_flags(FlagParser& parser, Flags& flags);

/// Adds --context-size, for a program whose model heeds `Batch::split`. Local.
void add_context_flag(FlagParser& parser, Flags& flags);

/// A trainer's `main`: adds `flags` to the program's own in `parser`, reads the command line, and
/// runs `body` in a world of all ranks, as `tandem::run` does. Help and errors are printed once.
/// Returns the status to exit with. All ranks call it.
int start(int argc, char** argv, FlagParser& parser, Flags& flags,
          const std::function<int(World&)>& body);

}  // namespace tandem::train
