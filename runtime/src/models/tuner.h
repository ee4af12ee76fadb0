#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <optional>
#include <string>

#include "models/tuned_weights.h"
#include "tandem/freeze.h"
#include "tandem/lora.h"

namespace tandem::models {

/// Adds adapters and freezes weights: in each unit before it is sharded, and then in the rest.
class Tuner {
 public:
  Tuner(const DecoderConfig& config, const Tuning& tuning) : tuned_(select_tuned(config, tuning)) {
    if (tuning.lora_rank == 0) return;
    const auto seed = at::detail::getDefaultCPUGenerator().current_seed();
    lora_ = {.rank = tuning.lora_rank,
             .alpha = tuning.alpha(),
             .targets = {tuned_.adapted.begin(), tuned_.adapted.end()},
             .seed = static_cast<std::int64_t>(seed)};
  }

  const TunedWeights& tuned() const { return tuned_; }

  void tune_unit(torch::nn::Module& part, const std::string& name) const {
    if (lora_) nn::add_lora_to_unit(part, name, *lora_);
    freeze_chosen(part, name + ".");
  }
  void tune_rest(torch::nn::Module& model) const {
    if (lora_) nn::add_lora(model, *lora_);
    freeze_chosen(model, "");
  }

 private:
  void freeze_chosen(const torch::nn::Module& module, const std::string& prefix) const {
    for (const auto& each : module.named_parameters()) {
      if (tuned_.frozen.contains(prefix + each.key())) freeze(each.value());
    }
  }

  TunedWeights tuned_;
  std::optional<nn::LoraOptions> lora_;
};

}  // namespace tandem::models
