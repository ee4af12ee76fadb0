// tandem-images: trains a ResNet to classify images.
#include <tandem/models/resnet.h>
#include <tandem/train.h>
#include <tandem/train/image_data.h>
#include <torch/types.h>

#include <string>

namespace {

namespace models = tandem::models;
namespace train = tandem::train;

int train_classifier(tandem::World& world, train::Flags flags, const train::ImageFlags& images,
                     const std::string& name) {
  const auto data = train::open_image_data(world, flags, images);
  const auto config =
      models::find_resnet(name, data.image_size, data.channels, std::ssize(data.classes));
  if (!flags.lr) flags.lr = 0.16 / static_cast<double>(config.width);

  train::Trainer trainer(
      world, flags, data,
      {.items = "images",
       .settings = {{"model", config.name}, {"image size", std::to_string(data.image_size)}},
       .files = {{"classifier.json", train::classifier_json(data, config.name)}}});
  trainer.say(data.summary);
  auto model =
      trainer.build([&] { return models::ResNet(config, trainer.engine(), flags.recompute); });

  return trainer.fit(*model, [&](const tandem::Batch& batch) {
    const auto logits = model(batch["image"].to(trainer.engine().compute_dtype()));
    if (!model->is_training()) {
      trainer.record("accuracy", logits.argmax(1).eq(batch["label"]));
      trainer.record_count("samples", batch.weights().sum());
    }
    return torch::cross_entropy_loss(logits.to(torch::kFloat), batch["label"], {},
                                     at::Reduction::None);
  });
}

}  // namespace

int main(int argc, char** argv) {
  train::Flags flags{.epochs = 4, .default_batch = 128};
  train::ImageFlags images;
  std::string model = "auto";
  train::FlagParser parser(
      "tandem-images", "Trains a ResNet to classify images, sharded over the ranks of an MPI job.");
  train::add_flags(parser, images);
  parser.choice("--model", model,
                {"auto", "resnet8", "resnet20", "resnet18", "resnet34", "resnet50"},
                "auto is resnet8 up to --image-size 64, else resnet18");
  parser.real("--lr", flags.lr,
              "The peak learning rate (default: 0.01 for resnet8 and resnet20, else 0.0025)");
  return train::start(argc, argv, parser, flags, [&](tandem::World& world) {
    return train_classifier(world, flags, images, model);
  });
}
