#include "training/flags.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <limits>

namespace training {
namespace {

constexpr auto kLargest = std::numeric_limits<std::int64_t>::max();

void add_training(FlagParser& parser, Flags& flags) {
  parser.count("--micro-batch", flags.micro_batch, 0,
               "Samples that a rank runs at once; 0 for its whole share");
  parser.real("--min-lr", flags.min_lr, "Where the cosine ends (default: a tenth of --lr)");
  parser.choice("--schedule", flags.schedule, {"cosine", "constant"}, "What follows the warm-up");
  parser.count("--warmup", flags.warmup, 0,
               "Steps of linear warm-up (default: a twentieth of all)");
  parser.real("--weight-decay", flags.weight_decay, "For parameters of two or more dimensions");
  parser.real("--clip", flags.clip, "The largest gradient norm; 0 for no clipping");
  parser.number("--seed", flags.seed, std::int64_t{0}, kLargest,
                "For the weights and the order of the samples");
  parser.toggle("--no-shuffle", flags.no_shuffle, "Take the samples in order");
  const auto deterministic = [&] {
    flags.deterministic = true;
    setenv("NCCL_ALGO", "^NVLS,NVLSTree", /*replace=*/0);  // which NCCL reads as the World is made
  };
  parser.toggle("--deterministic", deterministic,
                "The same bits in every run on the same ranks and hardware; slower on GPUs");
  parser.count("--eval-every", flags.eval_every, 0,
               "Steps between validations; 0 for one at the end");
  parser.toggle("--eval-only", flags.eval_only,
                "Only validate: the newest checkpoint in --out, or else the model as it starts");
}

void add_sharding(FlagParser& parser, Flags& flags) {
  parser.choice("--dtype", flags.dtype, {"auto", "fp32", "bf16", "fp16"},
                "Of forward and backward; auto is bf16 on a GPU that has it, else fp32");
  const auto recompute = [&](const std::string& text) {
    flags.recompute =
        parse_count_or_all("--recompute", text, 0).value_or(std::numeric_limits<int>::max());
  };
  parser.add("--recompute", recompute, "N|all",
             "Recompute the first N layers in backward, to save memory");
  const auto buffers = [&](const std::string& text) {
    flags.weight_buffers = parse_count_or_all("--weight-buffers", text, 2).value_or(0);
  };
  parser.add("--weight-buffers", buffers, "N|all",
             "More are filled further ahead; all gathers once in a step", "2");
  parser.number("--shard-size", flags.shard_size, 0, 1'000'000,
                "Shard within groups of N ranks; 0 for all");
  parser.choice("--reduce-dtype", flags.reduce_dtype, {"fp32", "bf16"},
                "Of gradients on the wire; sums are fp32");
  parser.toggle("--no-overlap", flags.no_overlap,
                "Wait for each transfer, to see what the overlap is worth");
  parser.toggle("--register-buffers", flags.register_buffers,
                "On GPUs, register the buffers with NCCL; not measured yet");
  parser.toggle("--no-share-buffers", flags.no_share_buffers,
                "On CPUs, send messages even within a host");
}

void add_machine(FlagParser& parser, Flags& flags) {
  parser.add(
      "--memory-budget",
      [&](const std::string& text) { flags.memory_budget = parse_size("--memory-budget", text); },
      "SIZE", "Of a rank's tensors, such as 70GiB; as few layers as fit are recomputed");
  parser.number("--threads", flags.world.threads, 0, 4096,
                "Of each rank; 0 for its share of the cores");
  const auto device = [&](const std::string& name) { flags.world.device = parse_device(name); };
  parser.add("--device", device, "auto|cpu|cuda", "auto takes the GPUs if there are any");
  parser.number("--timeout", flags.world.timeout, 1.0, 1e9,
                "Seconds that a rank may wait for the others or its disk (default: 600)");
}

void add_outputs(FlagParser& parser, Flags& flags) {
  parser.path("--out", flags.out,
              "A folder for metrics.jsonl and checkpoints; a run that is in it is resumed");
  parser.count("--save-every", flags.save_every, 0,
               "Steps between checkpoints; 0 for one at the end");
  const auto keep = [&](const std::string& text) {
    flags.keep = parse_count_or_all("--keep", text, 1).value_or(0);
  };
  parser.add("--keep", keep, "N|all",
             "The newest checkpoints to keep (default: 2, or more if the run kept more before)");
  parser.toggle("--no-save", flags.no_save, "Write no checkpoints");
  parser.toggle("--allow-changes", flags.allow_changes,
                "Resume although the model, data, seed or batches have changed");
  parser.toggle("--rollback", flags.rollback,
                "If the run has diverged, resume from its last healthy checkpoint");
  parser.path("--export", flags.export_to,
              "A folder for the final weights, as Hugging Face lays them out");
  parser.choice("--export-dtype", flags.export_dtype, {"fp32", "bf16", "fp16"}, "Of those weights");
  parser.path("--trace", flags.trace,
              "A file for Perfetto, with all ranks' lanes from the third step on");
  parser.number("--trace-steps", flags.trace_steps, 1, 1000, "Steps in it");
}

}  // namespace

tandem::DeviceKind parse_device(const std::string& name) {
  if (name == "auto") return tandem::DeviceKind::kAuto;
  if (name == "cpu") return tandem::DeviceKind::kCpu;
  if (name == "cuda") return tandem::DeviceKind::kCuda;
  throw tandem::Error("--device is '", name, "'; use auto, cpu or cuda");
}

bool Flags::resumes() const {
  namespace fs = std::filesystem;
  const auto is_checkpoint = [](const fs::path& path) {
    return path.filename().string().starts_with("step-");
  };
  std::error_code absent;
  return !out.empty() &&
         std::ranges::any_of(fs::directory_iterator(fs::path(out) / "checkpoints", absent),
                             is_checkpoint, &fs::directory_entry::path);
}

void add_flags(FlagParser& parser, Flags& flags) {
  add_training(parser, flags);
  add_sharding(parser, flags);
  add_machine(parser, flags);
  add_outputs(parser, flags);
}

}  // namespace training
