#include "tandem/train/flags.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include "cost/workload.h"
#include "io/text.h"

namespace tandem::train {
namespace {

void add_length_flags(FlagParser& parser, Flags& flags) {
  const auto steps = [&](const std::string& text) {
    flags.steps = parse_number("--steps", text, std::int64_t{1}, std::int64_t{1'000'000'000});
  };
  parser.add("--steps", steps, "N", "The step to end at",
             flags.epochs ? "" : std::to_string(flags.steps));
  parser.number("--epochs", flags.epochs, 1, 1'000'000,
                "Passes over the data, in place of --steps");
  parser.check([&] {
    if (!flags.epochs || !parser.was_given("--steps")) return;
    if (parser.was_given("--epochs")) throw Error("give --epochs or --steps, not both");
    flags.epochs.reset();
  });
}

void add_training_flags(FlagParser& parser, Flags& flags) {
  const auto rounded = detail::concat(" (default: ", flags.default_batch,
                                      ", rounded up to a multiple of the ranks)");
  parser.count("--global-batch", flags.global_batch, 1,
               "Samples in a step, over all ranks" + (flags.global_batch ? "" : rounded));
  parser.count("--micro-batch", flags.micro_batch, 0,
               "Samples that a rank runs at once; 0 for its whole share");
  parser.real("--lr", flags.lr,
              flags.lr ? "The peak learning rate" : "The peak learning rate (default: 0.001)");
  parser.real("--min-lr", flags.min_lr, "Where the decay ends (default: a tenth of --lr)");
  parser.choice("--schedule", flags.schedule, {"cosine", "linear", "wsd", "constant"},
                "What follows the warm-up; wsd is constant until a linear decay");
  parser.count("--decay-steps", flags.decay_steps, 1,
               "Steps of that decay, at the end (default: a fifth of all)");
  parser.check([&] {
    if (flags.decay_steps && flags.schedule != "wsd" && parser.was_given("--decay-steps"))
      throw Error("--decay-steps needs --schedule wsd, but that is ", flags.schedule);
  });
  parser.count("--warmup", flags.warmup, 0,
               "Steps of linear warm-up (default: a twentieth of all)");
  parser.choice("--optimizer", flags.optimizer, {"adamw", "muon"},
                "muon takes the blocks' matrices and leaves the rest to AdamW, with the same --lr "
                "and --weight-decay");
  parser.real("--weight-decay", flags.weight_decay, "For parameters of two or more dimensions");
  parser.real("--clip", flags.clip, "The largest gradient norm; 0 for no clipping");
  parser.number("--ema", flags.ema, 0.0, 0.999999,
                "Validate and export a moving average of the weights with this decay, such as "
                "0.9999; 0 for none");
  parser.toggle("--no-ema-warmup", flags.no_ema_warmup,
                "Use that decay from the start, in place of a smaller one that grows to it");
  parser.check([&] {
    if (parser.was_given("--no-ema-warmup") && flags.no_ema_warmup && flags.ema == 0)
      throw Error("--no-ema-warmup needs --ema, the decay of the average");
  });
  parser.number("--seed", flags.seed, std::int64_t{0}, std::numeric_limits<std::int64_t>::max(),
                "For the weights, the order of the samples and stochastic rounding");
  parser.toggle("--no-shuffle", flags.no_shuffle, "Take the samples in order");
  parser.check([&flags] {
    // NCCL reads it as the World is made.
    if (flags.deterministic) setenv("NCCL_ALGO", "^NVLS,NVLSTree", /*replace=*/0);
  });
  parser.toggle("--deterministic", flags.deterministic,
                "The same bits in every run on the same ranks and hardware; slower on GPUs");
  parser.count("--eval-every", flags.eval_every, 0,
               "Steps between validations; 0 for one at the end, or ten with --keep-best");
  parser.count("--eval-batches", flags.eval_batches, 0,
               "Global batches in a validation; 0 for all");
  parser.toggle("--eval-only", flags.eval_only,
                "Only validate: the newest checkpoint in --out, or else the model as it starts");
}

void add_precision_flags(FlagParser& parser, Flags& flags) {
  parser.choice("--dtype", flags.dtype, {"auto", "fp32", "bf16", "fp16", "fp8"},
                "Of forward and backward; auto is bf16 on a GPU that has it, else fp32; fp8 is "
                "bf16 with the linear layers' products in FP8");
  const auto usual = detail::concat(" (default: ", detail::cost::kUsualFp8MinWidth, ")");
  parser.count("--fp8-min-width", flags.fp8_min_width, 0,
               "Narrower layers stay in bf16" + (flags.fp8_min_width ? "" : usual));
  parser.check([&] {
    if (parser.was_typed("--fp8-min-width") && flags.fp8_min_width && flags.dtype != "fp8")
      throw Error("--fp8-min-width needs --dtype fp8, but that is ", flags.dtype);
  });
  parser.choice("--offload", flags.offload, {"none", "optimizer"},
                "optimizer keeps the master weights and the optimizer's state in host memory");
  parser.choice("--state-dtype", flags.state_dtype, {"fp32", "bf16"},
                "Of the master weights, gradients and optimizer state; bf16 rounds stochastically");
}

void add_sharding_flags(FlagParser& parser, Flags& flags) {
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
             "More are filled further ahead; all gathers once in a step",
             flags.weight_buffers > 0 ? std::to_string(flags.weight_buffers) : "all");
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

void add_machine_flags(FlagParser& parser, Flags& flags) {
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

void add_output_flags(FlagParser& parser, Flags& flags) {
  parser.path("--out", flags.out,
              "A folder for metrics.jsonl and checkpoints; a run that is in it is resumed");
  parser.count("--save-every", flags.save_every, 0,
               "Steps between checkpoints; 0 for one at the end");
  parser.check([&flags, usual = flags.save_every] {
    if (flags.save_every != usual && flags.out.empty() && !flags.no_save)
      throw Error("--save-every needs --out, the folder to save in");
  });
  const auto keep = [&](const std::string& text) {
    flags.keep = parse_count_or_all("--keep", text, 1).value_or(0);
  };
  parser.add("--keep", keep, "N|all",
             "The newest checkpoints to keep (default: 2, or more if the run kept more before)");
  parser.toggle("--keep-best", flags.keep_best,
                "Also keep the checkpoint with the best validation; exports and --eval-only then "
                "take that one");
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
  parser.path("--profile", flags.profile, "Measure one step, for tandem plan --model FILE");
  parser.choice("--progress", flags.progress, {"auto", "bar", "lines"},
                "auto is a bar on a terminal, and else a line every few seconds");
}

std::vector<std::string> split_at_commas(const char* flag, const std::vector<std::string>& lists) {
  std::vector<std::string> items;
  for (const auto& list : lists) {
    for (const auto item : detail::split_text(list, ',')) {
      if (items.emplace_back(detail::trimmed(item)).empty())
        throw Error(flag, " is '", list, "'; put a pattern on each side of a comma");
    }
  }
  return items;
}

}  // namespace

bool Flags::resumes() const {
  const auto is_checkpoint = [](const std::filesystem::path& path) {
    return path.filename().string().starts_with("step-");
  };
  std::error_code absent;
  return !out.empty() &&
         std::ranges::any_of(std::filesystem::directory_iterator(out + "/checkpoints", absent),
                             is_checkpoint, &std::filesystem::directory_entry::path);
}

void add_flags(FlagParser& parser, Flags& flags) {
  parser.add_missing([&] {
    add_length_flags(parser, flags);
    add_training_flags(parser, flags);
    add_precision_flags(parser, flags);
    add_sharding_flags(parser, flags);
    add_machine_flags(parser, flags);
    add_output_flags(parser, flags);
  });
}

void add_accumulation_flag(FlagParser& parser, Flags& flags) {
  parser.choice("--accumulate-by", flags.accumulate_by, {"batch", "layer"},
                "layer runs all micro-batches through a layer before the next: less traffic, more "
                "activations");
}

void add_freeze_flag(FlagParser& parser, Flags& flags) {
  parser.texts("--freeze", flags.freeze, "PATTERN",
               "Parameters that do not train, and are stored once; it may be repeated");
}

void add_lora_flags(FlagParser& parser, Flags& flags) {
  parser.number("--lora-rank", flags.lora_rank, 0, 65536,
                "Train LoRA adapters of this rank, and freeze all else; 0 for none");
  parser.number("--lora-alpha", flags.lora_alpha, 1e-6, 1e6,
                "Adapters are scaled by this over the rank (default: twice the rank)");
  parser.texts("--lora-targets", flags.lora_targets, "PATTERN,...",
               "The linear layers that get an adapter (default: the blocks' *_proj)");
  parser.path("--export-adapter", flags.export_adapter,
              "A folder for the adapters alone, as peft lays them out");
  parser.check([&] {
    for (const char* flag : {"--lora-alpha", "--lora-targets", "--export-adapter"}) {
      if (flags.lora_rank == 0 && parser.was_given(flag))
        throw Error(flag, " needs --lora-rank, the rank of the adapters, such as 16");
    }
    flags.lora_targets = split_at_commas("--lora-targets", flags.lora_targets);
  });
}

void add_expert_flags(FlagParser& parser, Flags& flags) {
  parser.number("--expert-size", flags.expert_size, 1, 1'000'000,
                "Share the experts out among N ranks, which then exchange tokens");
  parser.real("--aux-loss", flags.aux_loss,
              "The coefficient of the experts' load-balancing loss; 0 for none (default: the "
              "model's own)");
  parser.choice("--export-experts", flags.export_experts, {"separate", "stacked"},
                "separate writes each expert's matrices as tensors of their own, as transformers "
                "does");
  parser.check([&] {
    if (parser.was_typed("--export-experts") && flags.export_to.empty())
      throw Error("--export-experts needs --export, the folder for the weights");
  });
}

void add_context_flag(FlagParser& parser, Flags& flags) {
  parser.number("--context-size", flags.context_size, 1, 1'000'000,
                "Split each sequence over N ranks, which count as one in the batch sizes");
}

// The flags are read first, since --timeout also limits the start of MPI. Help and errors wait
// until MPI runs, so that one rank prints them.
int start(int argc, char** argv, FlagParser& parser, Flags& flags,
          const std::function<int(World&)>& body) {
  bool trains = false;
  std::exception_ptr error;
  try {
    add_flags(parser, flags);
    trains = parser.parse(argc, argv);
  } catch (...) {
    error = std::current_exception();
  }
  return tandem::run(argc, argv, flags.world.timeout, [&] {
    if (error) std::rethrow_exception(error);
    if (trains) {
      World world(MPI_COMM_WORLD, flags.world);
      return body(world);
    }
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) std::cout << parser.help() << std::flush;
    return 0;
  });
}

}  // namespace tandem::train
