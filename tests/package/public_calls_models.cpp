// The calls of tandem::models and of the planner. See public_calls.cpp.
#include <tandem/data_loader.h>
#include <tandem/models.h>
#include <tandem/nn.h>
#include <tandem/planning.h>

namespace models_calls {

namespace models = tandem::models;

template <typename... Results>
void use(const Results&... /*results*/) {}

void call_sources() {
  auto source = models::find_model(models::preset_names());
  const auto folders = models::token_folders({"train_00000.npy"});
  models::check_alike(folders);
  source.use_byte_tokens();
  source.use_tokens_of(folders);
  source.check_tokens(folders);
  use(source.has_own_tokens(), source.identity(), folders[0].tokenizer_files());
  use(models::parse_config(models::config_text(source.config)));
  use(models::rotary_frequencies(source.config), models::flops_per_token(source.config, 128));
}

void call_decoder(tandem::World& world, tandem::Engine& engine, tandem::DataLoader& loader,
                  const models::ModelSource& source, const at::Tensor& tokens) {
  const models::DecoderImpl whole(source.config, engine.device());
  const models::DecoderImpl unattached(source.config, engine);
  auto model = models::build_decoder(engine, whole.config(), {.recompute = 1});
  models::load_weights(engine, source);
  tandem::nn::DeferredLoss loss;
  use(model->forward(tokens), model->losses(model->hidden({tokens})[0], tokens));
  use(model->add_losses(loss, {{tokens, tokens, tokens}}), model->has_embedding_units());
  models::accumulate(engine, model, {{tokens, tokens, tokens}});
  for (auto& step : loader) models::accumulate(engine, model, step, true);
  use(models::validation_loss(world, model, loader),
      models::generate(model, engine.device(), 8, 8));
}

void call_resnet(tandem::Engine& engine, const at::Tensor& images) {
  const auto config = models::find_resnet("auto", 32, 3, 10);
  const models::ResNetImpl whole(config);
  const models::ResNetImpl unattached(config, engine);
  use(models::build_resnet(engine, config)->forward(images));
}

void call_planner(tandem::World& world, tandem::Engine& engine,
                  const models::DecoderConfig& config) {
  tandem::StepProfile::check_path("step.json");
  tandem::StepProfile(engine, 4).write("step.json");
  use(models::read_costs("step.json"));
  use(tandem::explain_out_of_memory(std::current_exception(), world,
                                    {.costs = models::decoder_costs(config, 128)}, &engine));
}

}  // namespace models_calls
