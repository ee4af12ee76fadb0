#include "tandem/train/decoder_run.h"

namespace tandem::train {

models::DecoderConfig decoder_config(const World& world, const Flags& flags,
                                     models::DecoderConfig config) {
  const auto refuse_if = [&](bool is_set, const char* flag) {
    if (is_set && config.num_experts == 0)
      throw Error(flag, " is for a model with experts, but this one is dense; leave it out");
  };
  refuse_if(flags.expert_size != 1, "--expert-size");
  refuse_if(flags.aux_loss.value_or(0) != 0, "--aux-loss");
  refuse_if(flags.export_experts != "separate", "--export-experts");
  models::check_parallel_sizes(config, {.ranks = world.size(),
                                        .shard_group = flags.shard_size,
                                        .expert_size = flags.expert_size,
                                        .context_size = flags.context_size});
  if (flags.aux_loss) config.router_aux_loss_coef = *flags.aux_loss;
  return config;
}

// Each is the same on all ranks, and so is its own mean.
void record_routing(World& world, Trainer& trainer, models::Decoder& model) {
  const auto routing = model->take_routing_metrics(world);
  if (!routing) return;
  if (routing->aux_loss.defined()) trainer.record("aux_loss", routing->aux_loss);
  trainer.record("expert_load_max", routing->expert_load_max);
  trainer.record("expert_load_min", routing->expert_load_min);
}

}  // namespace tandem::train
