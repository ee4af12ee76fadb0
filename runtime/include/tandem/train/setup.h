#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/engine.h"
#include "tandem/lora.h"
#include "tandem/models/decoder_config.h"
#include "tandem/optim.h"
#include "tandem/train/flags.h"
#include "tandem/train/report.h"

// From flags to the library's objects, as the Trainer makes them.
namespace tandem::train {

/// For "fp32", "bf16" or "fp16". Local.
at::ScalarType dtype_named(const std::string& name);

/// Local.
EngineOptions engine_options(const World& world, const Flags& flags);

/// For a decoder: the flags of `add_lora_flags` and `add_freeze_flag`. Local.
models::Tuning tuning(const Flags& flags);

/// For `nn::add_lora` on a model of your own; nothing without --lora-rank. Local.
std::optional<nn::LoraOptions> lora_options(const Flags& flags);

/// Gives `flags.lr` a default. A model with pretrained weights passes their rate too, which then
/// holds unless the run resumes: then it keeps the rate that it had. All ranks call it.
void set_default_lr(World& world, Flags& flags, double from_scratch,
                    std::optional<double> pretrained = std::nullopt);

/// With betas 0.9 and 0.95. Only parameters of two or more dimensions decay. Local.
AdamW make_optimizer(const Engine& engine, double weight_decay);
/// That, or Muon, as --optimizer and --weight-decay say. All ranks call it.
std::shared_ptr<torch::optim::Optimizer> make_optimizer(const Engine& engine, const Flags& flags);

/// Throws now if --trace, --profile or an export cannot be written, or if an output would
/// replace one of `inputs`, a checkpoint or another output. `exported` are the files that go with
/// the weights. All ranks call it, once the checkpoints have their folder.
void check_outputs(World& world, const Flags& flags, const std::vector<std::string>& inputs,
                   const std::map<std::string, std::string>& exported = {});

/// Lines on the model, the ranks, their memory and the layers in FP8. The optimizer's state is
/// `moments` times as large as the gradients; 0 leaves it out. All ranks call it.
std::string describe_run(World& world, const Engine& engine, int moments = 2);

/// Fills in the peaks of memory, with the work that is queued, and without waiting for it. All
/// ranks call it.
void measure_memory(World& world, StepMetrics& metrics);

}  // namespace tandem::train
