#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/world.h"
#include "training/flag_parser.h"

namespace training {

/// The settings that all trainers have; `--help` says what they mean.
struct Flags {
  std::int64_t steps = 200;
  std::optional<std::int64_t> global_batch;
  std::int64_t micro_batch = 0;
  std::optional<double> lr;
  std::optional<double> min_lr;
  std::string schedule = "cosine";
  std::optional<std::int64_t> warmup;
  double weight_decay = 0.1;
  double clip = 1;
  std::int64_t seed = 0;
  bool no_shuffle = false;
  bool deterministic = false;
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
  tandem::WorldOptions world;

  std::int64_t eval_every = 0;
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

  /// Whether --out holds a checkpoint. The run then has to keep its batch, whatever its ranks.
  bool resumes() const;
};

/// Adds them, but for --steps, --global-batch and --lr, whose defaults each trainer explains
/// itself.
void add_flags(FlagParser& parser, Flags& flags);

tandem::DeviceKind parse_device(const std::string& name);

}  // namespace training
