// tandem-images: trains a ResNet to classify images, or tunes a pretrained one.
#include <tandem/models/resnet.h>
#include <tandem/train.h>
#include <tandem/train/image_data.h>
#include <torch/types.h>

#include <optional>
#include <string>
#include <vector>

namespace {

namespace models = tandem::models;
namespace train = tandem::train;

int train_classifier(tandem::World& world, train::Flags flags, const train::ImageFlags& images,
                     const std::string& name) {
  const auto base = models::find_pretrained_resnet(name);
  const auto data = train::open_image_data(world, flags, images, base);
  auto config = base ? base->config : models::find_resnet(name, data.image_size, data.channels, 0);
  config.classes = std::ssize(data.classes);
  train::set_default_lr(world, flags, 0.16 / static_cast<double>(config.width),
                        base ? std::optional(models::tuning_rate(*base)) : std::nullopt);

  train::Trainer trainer(world, flags, data,
                         {.items = "images",
                          .settings = {{"model", base ? base->identity() : config.name},
                                       {"image size", std::to_string(data.image_size)}},
                          .files = {{"classifier.json", train::classifier_json(data, config.name)}},
                          .inputs = base ? base->files : std::vector<std::string>(),
                          .best = {.metric = "accuracy", .highest = true}});
  trainer.say(data.summary);
  auto model = trainer.build(
      [&] { return models::ResNet(config, trainer.engine(), flags.recompute, flags.freeze); });
  const auto load_weights = [&](tandem::Engine& engine) {
    if (base) models::load_weights(engine, *base, /*with_head=*/base->classes == data.classes);
  };

  const auto loss = [&](const tandem::Batch& batch) {
    const auto logits = model(batch["image"].to(trainer.engine().compute_dtype()));
    if (!model->is_training()) {
      trainer.record("accuracy", logits.argmax(1).eq(batch["label"]));
      trainer.record_count("samples", batch.weights().sum());
    }
    return torch::cross_entropy_loss(logits.to(torch::kFloat), batch["label"], {},
                                     at::Reduction::None);
  };
  return trainer.fit(*model, loss, {.load_weights = load_weights});
}

}  // namespace

int main(int argc, char** argv) {
  train::Flags flags{.epochs = 4, .default_batch = 128};
  train::ImageFlags images;
  std::string model = "auto";
  train::FlagParser parser(
      "tandem-images", "Trains a ResNet to classify images, sharded over the ranks of an MPI job.");
  train::add_flags(parser, images);
  parser.text("--model", model,
              "resnet8, resnet20, resnet18, resnet34 or resnet50 with random weights; auto for "
              "resnet8 up to --image-size 64, else resnet18; or a pretrained ResNet: a safetensors "
              "file, a folder, or a name in Hugging Face's cache");
  train::add_freeze_flag(parser, flags);
  parser.real("--lr", flags.lr,
              "The peak learning rate (default: 0.01 for resnet8 and resnet20, else 0.0025; "
              "for pretrained weights, 0.5% of their typical size)");
  parser.check([&] {
    if (flags.dtype == "fp8")
      throw tandem::Error("--dtype fp8 is for linear layers, not convolutions; use --dtype bf16");
    if (flags.optimizer == "muon")
      throw tandem::Error("--optimizer muon is for linear layers, not convolutions; leave it out");
  });
  return train::start(argc, argv, parser, flags, [&](tandem::World& world) {
    return train_classifier(world, flags, images, model);
  });
}
