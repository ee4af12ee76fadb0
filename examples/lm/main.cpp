// tandem-lm: trains a decoder on text, tokens or conversations.
#include <dlfcn.h>
#include <link.h>
#include <tandem/models/adapter.h>
#include <tandem/models/costs.h>
#include <tandem/models/decoder.h>
#include <tandem/train.h>
#include <tandem/train/decoder_run.h>
#include <tandem/train/token_data.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace {

namespace models = tandem::models;
namespace train = tandem::train;

struct Settings {
  train::Flags run{.default_batch = 24, .eval_batches = 8};
  train::TokenFlags tokens{.can_pack = true};
  std::string model = "tiny";
  bool plain_layers = false;
  std::string shard_embeddings = "auto";

  models::Layers layers() const {
    return plain_layers ? models::Layers::kPlain : models::Layers::kFused;
  }
  models::EmbeddingUnits embedding_units() const {
    using enum models::EmbeddingUnits;
    if (shard_embeddings == "auto") return kAuto;
    return shard_embeddings == "on" ? kAlways : kNever;
  }
};

// Text that is wherever the program runs: the headers beside the loaded libtorch.
std::string libtorch_headers() {
  link_map* library = nullptr;
  if (void* handle = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)) {
    dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&library));
    dlclose(handle);
  }
  if (library != nullptr) {
    const auto folder = std::filesystem::path(library->l_name).parent_path() / "../include/torch";
    if (std::filesystem::is_directory(folder)) return std::filesystem::canonical(folder);
  }
  throw tandem::Error("libtorch's headers, the default text, are not installed here; pass --data");
}

void add_flags(train::FlagParser& parser, Settings& settings) {
  parser.path(
      "--model", settings.model,
      "A preset (" + models::preset_names() +
          "), a config.json, a folder with that and model.safetensors, or a name at Hugging Face");
  train::add_data_flag(parser, settings.tokens, "libtorch's headers");
  train::add_flags(parser, settings.tokens);
  train::add_lora_flags(parser, settings.run);
  train::add_freeze_flag(parser, settings.run);
  train::add_accumulation_flag(parser, settings.run);
  train::add_expert_flags(parser, settings.run);
  train::add_context_flag(parser, settings.run);
  parser.toggle("--plain-layers", settings.plain_layers,
                "Use libtorch's own operations in place of the fused ones");
  parser.choice("--shard-embeddings", settings.shard_embeddings, {"auto", "on", "off"},
                "Make units of an untied embedding and head; auto does if that saves memory");
  parser.real("--lr", settings.run.lr,
              "The peak learning rate (default: 2e-5 for pretrained weights, 2e-4 with LoRA; "
              "from scratch 0.4 / width, at most 0.003)");
  parser.check([&settings] {
    auto& [run, tokens, model, plain_layers, shard_embeddings] = settings;
    if (plain_layers && run.dtype == "fp8")
      throw tandem::Error("--dtype fp8 needs the fused layers; leave out --plain-layers");
    if (std::error_code absent; std::filesystem::equivalent(model, run.export_to, absent)) {
      throw tandem::Error(
          "--export is the folder of --model, whose weights would be lost; use another");
    }
    if (!tokens.data.empty()) return;
    tokens.data = run.eval_only && !tokens.val_data.empty() ? tokens.val_data : libtorch_headers();
  });
}

train::TrainerOptions trainer_options(const models::ModelSource& source,
                                      const models::DecoderConfig& config, const Settings& settings,
                                      std::int64_t seq_len) {
  const auto tuning = train::tuning(settings.run);
  auto inputs = settings.tokens.paths();
  inputs.push_back(source.weights.value_or(settings.model));
  auto identity = source.identity();
  if (!settings.run.eval_only) identity["sequence length"] = std::to_string(seq_len);
  const auto flops_per_token = [config, tuning](std::int64_t length) {
    return models::flops_per_token(config, length, tuning);
  };
  return {.items = "tokens",
          .flops_per_item = flops_per_token(seq_len),
          .flops_per_token = flops_per_token,
          .settings = identity,
          .files = source.files,
          .inputs = inputs,
          .costs = models::decoder_costs(config, seq_len, settings.layers(), tuning,
                                         settings.embedding_units()),
          .adapter = models::adapter_options(source)};
}

train::Loss next_token_loss(models::Decoder& model, const std::vector<tandem::Batch>& batches) {
  std::vector<models::MicroBatch> parts;
  parts.reserve(batches.size());
  for (const auto& batch : batches) parts.push_back(models::micro_batch_of(batch));
  tandem::nn::DeferredLoss sum;
  const auto count = model->add_losses(sum, parts);
  return {std::move(sum), count};
}

int train_decoder(tandem::World& world, Settings& settings) {
  auto& flags = settings.run;
  auto source = models::find_model(settings.model);
  const auto config = train::decoder_config(world, flags, source.config);
  const bool is_sparse = config.num_experts > 0 &&
                         std::ranges::count(config.sparse_layers, false) < config.num_hidden_layers;
  // The Trainer states the coefficient in force, also where that is the model's own.
  flags.aux_loss = is_sparse ? std::optional(config.router_aux_loss_coef) : std::nullopt;
  const auto data = train::open_token_data(world, flags, settings.tokens, source);
  const double scratch_lr = std::min(3e-3, 0.4 / static_cast<double>(config.hidden_size));
  const double tuning_lr = flags.lora_rank > 0 ? 2e-4 : 2e-5;
  train::set_default_lr(world, flags, scratch_lr,
                        source.weights ? std::optional(tuning_lr) : std::nullopt);

  train::Trainer trainer(world, flags, data,
                         trainer_options(source, config, settings, data.seq_len));
  auto model = trainer.build([&] {
    return models::Decoder(config, trainer.engine(), settings.layers(), flags.recompute,
                           train::tuning(flags), settings.embedding_units());
  });
  const auto on_start = [&](bool /*resumed*/) {
    if (flags.eval_only) return;
    if (settings.plain_layers)
      trainer.say(
          "with --plain-layers that holds for the update; the layers run libtorch's kernels");
    if (model->has_embedding_units()) trainer.say("the embedding and the head are units");
  };
  const auto routing = [&](std::int64_t /*step*/) { train::record_routing(world, trainer, model); };
  const auto validate = [&](tandem::DataLoader& loader) {
    return train::Metrics{{"loss", models::validation_loss(world, model, loader)}};
  };
  const auto loss = [&](const auto& batches) { return next_token_loss(model, batches); };
  const auto load = [&](tandem::Engine& engine) { models::load_weights(engine, source); };
  const int status = trainer.fit_by_layer(
      *model, loss,
      {.on_start = on_start, .before_update = routing, .validate = validate, .load_weights = load});

  if (status == 0 && data.is_text && !flags.eval_only) {
    const auto device = trainer.engine().device();
    trainer.evaluate(
        [&] { trainer.say("sample:\n" + models::generate(model, device, data.seq_len, 240)); });
  }
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  train::FlagParser parser(
      "tandem-lm", "Trains or fine-tunes a language model, sharded over the ranks of an MPI job.");
  add_flags(parser, settings);
  return train::start(argc, argv, parser, settings.run,
                      [&](tandem::World& world) { return train_decoder(world, settings); });
}
