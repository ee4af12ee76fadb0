// The calls for groups of ranks, experts, split sequences and Muon. See public_calls.cpp.
#include <tandem/models.h>
#include <tandem/tandem.h>
#include <tandem/train.h>
#include <tandem/train/decoder_run.h>

namespace parallel_calls {

namespace models = tandem::models;
namespace nn = tandem::nn;
namespace train = tandem::train;

template <typename... Results>
void use(const Results&... /*results*/) {}

void call_groups(tandem::World& world, const at::Tensor& x) {
  const tandem::ProcessGroup group(world, 2);
  use(group.rank(), group.size(), group.stride(), group.member(0));
  tandem::all_reduce(group, x);
  use(tandem::all_gather(group, x), tandem::all_to_all(group, x));
  use(tandem::all_to_all(group, x, {1, 0}));
}

void call_splits(const tandem::Batch& batch, const tandem::SequenceSplit& split) {
  use(batch.split(), batch.has_lengths("tokens"));
  use(split.part_length(), split.offset(), split.unpadded_length(), split.part_of(batch["tokens"]));
}

void call_experts(const at::Tensor& x) {
  nn::Experts layer(8, 8, 4);
  const auto weights = layer->weights();
  tandem::mark_experts(x);
  use(tandem::holds_experts(x), tandem::expert_group(x), layer->forward(x));
  use(nn::experts(x, weights), nn::plain_experts(x, weights));
  nn::AuxiliaryLoss loss(2);
  loss.add(nn::add_norm_experts(x, x, x, 1e-5, weights).router_logits);
  use(loss.sum(), loss.load());
}

void call_muon(const tandem::Engine& engine, const at::Tensor& weight) {
  tandem::mark_joined(weight, {4, 4});
  tandem::mark_embedding(weight);
  use(tandem::Muon(engine).counts());
}

void call_decoder(tandem::World& world, models::Decoder& model, const models::ModelSource& source) {
  models::check_parallel_sizes(source.config, {.ranks = 2, .expert_size = 2});
  model->set_aux_loss_coef(model->aux_loss_coef());
  use(model->take_routing_metrics(world), models::is_sparse(source.config, 0));
  use(models::separate_experts(source.files));
}

void call_runs(tandem::World& world, train::FlagParser& parser, train::Trainer& trainer,
               models::Decoder& model) {
  train::Flags flags;
  train::add_expert_flags(parser, flags);
  train::add_context_flag(parser, flags);
  train::record_routing(world, trainer, model);
  use(train::decoder_config(world, flags, model->config()));
  use(train::make_optimizer(trainer.engine(), flags));
}

}  // namespace parallel_calls
