// The calls for fine-tuning: freezing, adapters, packed rows and pretrained models. See
// public_calls.cpp.
#include <tandem/models.h>
#include <tandem/tandem.h>
#include <tandem/train.h>
#include <tandem/train/token_data.h>

namespace tuning_calls {

namespace models = tandem::models;
namespace nn = tandem::nn;
namespace train = tandem::train;

template <typename... Results>
void use(const Results&... /*results*/) {}

void call_freezing(tandem::Engine& engine, torch::nn::Module& model, const at::Tensor& weight) {
  tandem::NamePatterns patterns("--freeze", {"layers.0"});
  tandem::freeze(weight);
  tandem::freeze(model);
  tandem::freeze(model, patterns, "layers.0.");
  patterns.check_all_matched();
  use(patterns.empty(), patterns.patterns(), patterns.match("layers.0.weight"));
  use(tandem::is_frozen(weight), engine.frozen_parameters());
}

void call_adapters(tandem::World& world, tandem::Engine& engine, const at::Tensor& x) {
  nn::LinearWeights model(x);
  nn::add_lora_to_unit(model, "layers.0", {.rank = 8});
  nn::add_lora(model, {.targets = {"q_proj"}});
  tandem::declare_adapter(x, x, x, 2);
  const auto layer = nn::with_adapter({.weight = x});
  use(nn::adapted_layers(model), nn::linear(x, layer), nn::swiglu_linear(x, layer));
  use(nn::geglu(x), nn::geglu_linear(x, layer));

  const auto options = models::adapter_options(models::find_model("owner/name"));
  models::check_adapter(engine, model);
  models::prepare_adapter_export(world, "adapter", options);
  models::export_adapter(engine, model, "adapter", options);
}

void call_packing(const tandem::ChatDataset& chats, const tandem::TokenDataset& tokens,
                  const tandem::Sample& sample, tandem::Step& step, models::Decoder& model) {
  use(chats.trimmed().sample_length(0), tokens.with_boundaries(0));
  sample.start_document(1);
  use(step.tokens().value_or(tandem::StepTokens()).padding());
  for (const auto& batch : step) {
    const auto row = models::micro_batch_of(batch);
    use(batch.documents(), batch.count_unpadded("targets"));
    use(model->packed_hidden(row), models::target_weights(row), model->tuning().alpha());
  }
}

void call_pretrained(tandem::Engine& engine, const models::ModelSource& source) {
  use(models::find_in_hub_cache("owner/name"), source.name_in_transformers("lm_head.weight"));
  if (const auto resnet = models::find_pretrained_resnet(models::resnet_names().front())) {
    models::load_weights(engine, *resnet);
    use(resnet->identity(), models::tuning_rate(*resnet));
  }
}

void call_runs(tandem::World& world, train::FlagParser& parser, tandem::Checkpoints& checkpoints) {
  train::Flags flags;
  train::TokenFlags tokens;
  parser.add_repeated("--each", [](const std::string&) {}, "TEXT", "");
  parser.texts("--texts", flags.freeze, "TEXT", "");
  train::add_freeze_flag(parser, flags);
  train::add_lora_flags(parser, flags);
  train::add_data_flag(parser, tokens);
  train::set_default_lr(world, flags, 1e-3, 1e-5);
  checkpoints.save_best(1);
  use(train::tuning(flags), train::lora_options(flags), tokens.paths(), checkpoints.best_step());
}

}  // namespace tuning_calls
