#include "flags.h"

#include "tandem/error.h"
#include "training/text.h"

namespace images {

std::optional<Flags> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  training::FlagParser parser(
      "tandem-images", "Trains a ResNet to classify images, sharded over the ranks of an MPI job.");
  parser.path(
      "--data", flags.data,
      "A data set as torchvision leaves it, a folder of class folders, or WebDataset shards");
  parser.path("--split", flags.split, "The split of --data to train on");
  parser.path("--label", flags.label, "coarse for CIFAR-100, or an attribute of CelebA");
  parser.path("--val-data", flags.val_data, "Other data to validate on");
  parser.path("--val-split", flags.val_split, "The split to validate on (default: val, else test)");
  parser.number("--val-fraction", flags.val_fraction, 0.0, 0.99,
                "Validate on this share of the training images instead; 0 for no validation "
                "(default: 0.05 if the data has no split for it)");
  parser.toggle("--allow-missing-shards", flags.allow_missing_shards,
                "Take numbered shards although some are missing");
  parser.choice("--model", flags.model,
                {"auto", "resnet8", "resnet20", "resnet18", "resnet34", "resnet50"},
                "auto is resnet8 up to --image-size 64, else resnet18");
  parser.number("--image-size", flags.image_size, 8, 4096,
                "The side of the model's input (default: that of small images, else 224)");
  parser.toggle("--no-augment", flags.no_augment, "Train without random crops and flips");
  parser.number("--epochs", flags.epochs, 1, 1'000'000,
                training::concat("Passes over the data (default: ", kDefaultEpochs, ")"));
  parser.count("--steps", flags.last_step, 1, "The step to end at, in place of --epochs");
  parser.count(
      "--global-batch", flags.global_batch, 1,
      "Images in a step, over all ranks (default: 128, rounded up to a multiple of the ranks)");
  parser.real("--lr", flags.lr,
              "The peak learning rate (default: 0.01 for resnet8 and resnet20, else 0.0025)");
  parser.number("--workers", flags.workers, 0, 1024,
                "Threads of each rank that decode images (default: the cores that training leaves "
                "free, from 2 to 32)");
  parser.count("--max-bad-samples", flags.max_bad_samples, 0,
               "Unreadable images that a rank may skip in an epoch");
  training::add_flags(parser, flags);
  if (!parser.parse(argc, argv)) return std::nullopt;
  if (flags.data.empty()) throw tandem::Error("--data is missing; name the folder of a data set");
  if (flags.epochs && flags.last_step) throw tandem::Error("give --epochs or --steps, not both");
  if (flags.val_fraction && !(flags.val_data.empty() && flags.val_split.empty())) {
    throw tandem::Error("give --val-fraction or else --val-data and --val-split, not both");
  }
  return flags;
}

}  // namespace images
