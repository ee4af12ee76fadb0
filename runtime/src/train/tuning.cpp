// What the flags mean for a model that does not start from scratch, or does not train as a whole.
#include "train/tuning.h"

#include <set>
#include <vector>

#include "io/text.h"
#include "nn/lora_targets.h"
#include "tandem/log.h"
#include "tandem/models/adapter.h"
#include "tandem/train/setup.h"
#include "train/saved_run.h"
#include "world_state.h"

namespace tandem::detail {
namespace {

std::string in_any_order(const std::vector<std::string>& patterns) {
  return join(std::set<std::string>(patterns.begin(), patterns.end()), ", ");
}

}  // namespace

std::map<std::string, std::string> tuning_settings(World& world, const train::Flags& flags) {
  const bool has_lora = flags.lora_rank > 0;
  const auto targets =
      flags.lora_targets.empty() ? kDefaultLoraTarget : in_any_order(flags.lora_targets);
  std::map<std::string, std::string> settings = {
      {"--lora-rank", has_lora ? concat(flags.lora_rank) : ""},
      {"--lora-alpha", has_lora ? format_exact(train::tuning(flags).alpha()) : ""},
      {"--lora-targets", has_lora ? targets : ""},
      {"--freeze", in_any_order(flags.freeze)}};
  // A resume compares only the settings that this job names.
  std::erase_if(settings, [&](const auto& setting) {
    if (!setting.second.empty()) return false;
    const auto saved = world.rank() == 0 ? saved_setting(flags.out, setting.first) : "";
    return world.state()->host().broadcast("Trainer", saved).empty();
  });
  return settings;
}

void check_tuning(const train::Flags& flags, const Engine& engine, const torch::nn::Module& model) {
  if (flags.lora_rank > 0 && nn::adapted_layers(model).empty())
    throw Error("--lora-rank is set, but the program has added no adapters; see nn::add_lora");
  const bool has_frozen = !engine.frozen_parameters().empty();
  if (!flags.freeze.empty() && !has_frozen)
    throw Error("--freeze is set, but the program has frozen nothing; see tandem::freeze");
  if (has_frozen && engine.parameters().empty() && !flags.eval_only)
    throw Error("all parameters are frozen, so nothing would train; narrow --freeze");
  if (!flags.export_adapter.empty()) models::check_adapter(engine, model);
}

}  // namespace tandem::detail

namespace tandem::train {

models::Tuning tuning(const Flags& flags) {
  return {.lora_rank = flags.lora_rank,
          .lora_alpha = flags.lora_alpha,
          .lora_targets = flags.lora_targets,
          .freeze = flags.freeze};
}

std::optional<nn::LoraOptions> lora_options(const Flags& flags) {
  if (flags.lora_rank == 0) return std::nullopt;
  return nn::LoraOptions{.rank = flags.lora_rank,
                         .alpha = flags.lora_alpha,
                         .targets = flags.lora_targets,
                         .seed = flags.seed};
}

void set_default_lr(World& world, Flags& flags, double from_scratch,
                    std::optional<double> pretrained) {
  if (flags.lr) return;
  flags.lr = pretrained.value_or(from_scratch);
  if (!pretrained || flags.eval_only) return;
  // The words of LearningRate::describe start with the peak, to six digits.
  const auto words = world.state()->host().broadcast(
      "set_default_lr", world.rank() == 0 ? detail::saved_text(flags.out, "schedule") : "");
  const auto peak = words.substr(0, words.find(' '));
  const auto saved = detail::to_number<double>(peak);
  if (!saved || peak == detail::concat(*pretrained)) return;
  flags.lr = peak == detail::concat(from_scratch) ? from_scratch : *saved;
  if (world.rank() == 0)
    log::info("[resume] keeping the learning rate " + peak + "; --lr changes that");
}

}  // namespace tandem::train
