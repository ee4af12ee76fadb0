#include "tandem/train/image_data.h"

#include <algorithm>
#include <set>
#include <utility>

#include "io/json.h"
#include "io/text.h"
#include "tandem/log.h"
#include "tandem/vision.h"
#include "train/saved_run.h"

namespace tandem::train {
namespace {

using vision::ImageDataset;

// Up to this side, images are taken whole; larger ones are photographs, to be cropped.
constexpr std::int64_t kSmall = 128;

struct ImageRequest : ImageFlags {
  bool eval_only = false;
  std::string out;
  bool as_rgb = false;
};

StorageOptions storage_options(const ImageRequest& flags) {
  return {.allow_missing_shards = flags.allow_missing_shards};
}

ImageDataset open_labelled(const std::string& path, const std::string& split,
                           const ImageRequest& flags) {
  ImageDataset images(path, {.split = split,
                             .label = flags.label,
                             .shards = {.storage = storage_options(flags)},
                             .refuse_undecodable = flags.max_bad_samples == 0,
                             .as_rgb = flags.as_rgb});
  for (std::int64_t i = 0; i < images.size(); ++i) {
    if (images.label(i).value_or(-1) >= 0) continue;
    throw Error("image ", i, " in the split '", split, "' of this ", images.format(),
                " data has no class, so it cannot serve for classifying");
  }
  return images;
}

void require_two_classes(const ImageDataset& images, const ImageRequest& flags) {
  std::set<std::int64_t> labels;
  for (std::int64_t i = 0; i < images.size() && labels.size() < 2; ++i) {
    labels.insert(images.label(i).value_or(0));
  }
  if ((flags.eval_only ? images.classes().size() : labels.size()) >= 2) return;
  throw Error("all images in the split '", flags.split, "' of --data have the one class '",
              images.classes()[*labels.begin()],
              "', and classifying needs two or more; name data with several, such as the folder "
              "that has a folder for each class");
}

// Empty if there is none.
std::string find_validation_split(const std::string& path, const ImageRequest& flags) {
  const auto splits = vision::image_splits(path, storage_options(flags));
  for (const char* name : {"val", "valid", "validation", "dev", "eval", "test"}) {
    if (std::ranges::find(splits, name) != splits.end()) return name;
  }
  return {};
}

// --eval-only trains on nothing, so held-out images serve where there are no others.
ImageRequest with_available_split(ImageRequest flags) {
  if (!flags.eval_only || flags.split != "train") return flags;
  const auto splits = vision::image_splits(flags.data, storage_options(flags));
  const auto is_training = [](const std::string& name) { return name.starts_with("train"); };
  if (std::ranges::any_of(splits, is_training)) return flags;
  const bool is_chosen = std::ranges::count(splits, flags.val_split) > 0;
  const auto split = is_chosen ? flags.val_split : find_validation_split(flags.data, flags);
  if (!split.empty()) flags.split = split;
  return flags;
}

// Empty if the images are to be taken from training.
std::string validation_split(const ImageRequest& flags) {
  if (flags.val_fraction) return {};
  if (!flags.val_split.empty()) return flags.val_split;
  auto split = find_validation_split(flags.val_data.empty() ? flags.data : flags.val_data, flags);
  if (!flags.val_data.empty()) return split.empty() ? "train" : split;
  // A split such as "all" or "trainval" holds the one that was found.
  const bool overlaps = flags.split == "all" || flags.split.find(split) != std::string::npos ||
                        split.starts_with(flags.split);
  return overlaps && !flags.eval_only ? "" : split;
}

// Whether the flags name one split for both training and validation, in so many words.
bool validates_on_training(const ImageRequest& flags) {
  const auto split = validation_split(flags);
  if (split != flags.split || !(flags.val_data.empty() || flags.val_data == flags.data))
    return false;
  return flags.eval_only || !flags.val_split.empty() || split == "train";
}

/// May take the images from `training`.
std::optional<ImageDataset> open_validation(const World& world, ImageDataset& training,
                                            const ImageRequest& flags) {
  if (flags.val_fraction == 0) return std::nullopt;
  const auto split = validation_split(flags);
  if (split.empty()) {
    auto [most, rest] = training.split(flags.val_fraction.value_or(0.05));
    if (flags.eval_only)
      detail::check_saved_part(flags.out, training.fingerprint(), most.fingerprint());
    training = std::move(most);
    return rest;
  }
  if (training.format() == "CelebA" && (flags.label.empty() || flags.label == "identity") &&
      flags.val_split.empty() && flags.val_data.empty()) {
    if (world.rank() == 0) {
      log::warning(
          "there is no validation, since CelebA's splits show different people; "
          "give --val-fraction, or try --label Smiling");
    }
    return std::nullopt;
  }
  const auto& path = flags.val_data.empty() ? flags.data : flags.val_data;
  auto images = open_labelled(path, split, flags);
  if (!validates_on_training(flags) && training.shares_files_with(images)) {
    throw Error("the split '", split,
                "' to validate on has files that are trained on too; "
                "name other images with --val-data or --val-split, or give --val-fraction");
  }
  const auto [theirs, ours] = std::ranges::mismatch(images.classes(), training.classes());
  if (theirs != images.classes().end()) {
    throw Error("label ", theirs - images.classes().begin(), " is '", *theirs,
                "' in validation but ",
                ours == training.classes().end() ? "unknown" : "'" + *ours + "'",
                " in training; give both the same classes");
  }
  if (images.fields()[0].shape[0] != training.fields()[0].shape[0]) {
    throw Error("one of --data and --val-data is grey, and the other has colour");
  }
  return images;
}

bool are_small(const ImageDataset& images) {
  const auto shape = images.fields()[0].shape;
  return std::min(shape[1], shape[2]) <= kSmall;
}

/// All but the data sets and the summary.
ImageData describe_task(const ImageDataset& images, const ImageRequest& flags) {
  const auto shape = images.fields()[0].shape;
  const auto side = std::min(shape[1], shape[2]);
  ImageData task;
  task.classes = images.classes();
  task.channels = shape[0];
  task.image_size =
      flags.image_size.value_or(are_small(images) ? std::max(8, static_cast<int>(side)) : 224);
  task.resize = are_small(images) ? task.image_size : task.image_size * 8 / 7;
  task.normalize = {{0.5}, {0.5}};
  if (task.channels == 3) task.normalize = {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
  return task;
}

ImageData describe_task(const ImageDataset& images, const ImageRequest& flags,
                        const models::PretrainedResNet& pretrained) {
  auto task = describe_task(images, flags);
  if (task.channels != pretrained.config.channels) {
    throw Error("--model takes images of ", pretrained.config.channels,
                " channel(s), but those of --data have ", task.channels, "; use another model");
  }
  const auto& theirs = pretrained.preprocessing;
  task.image_size = flags.image_size.value_or(theirs.crop);
  task.resize = are_small(images) ? task.image_size : task.image_size * theirs.resize / theirs.crop;
  task.normalize = {theirs.mean, theirs.std};
  return task;
}

std::vector<vision::Transform> plain_transforms(const ImageData& task) {
  return {vision::Resize{task.resize}, vision::CenterCrop{task.image_size}, task.normalize};
}

std::vector<vision::Transform> random_transforms(const ImageData& task,
                                                 const ImageDataset& images) {
  const auto& format = images.format();
  const int side = task.image_size;
  std::vector<vision::Transform> transforms = {vision::RandomResizedCrop{side}};
  if (are_small(images)) {
    // Grey sets are centred with care, and need less of a shift.
    const int padding = side / (format == "MNIST" ? 16 : 8);
    transforms = {vision::Resize{side}, vision::RandomCrop{side, padding}};
  }
  if (format != "MNIST" && format != "SVHN") transforms.emplace_back(vision::RandomFlip{});
  transforms.emplace_back(task.normalize);
  return transforms;
}

void add_image_flags(FlagParser& parser, ImageFlags& flags) {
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
  parser.number("--image-size", flags.image_size, 8, 4096,
                "The side of the model's input (default: a pretrained model's, else that of small "
                "images, else 224)");
  parser.toggle("--no-augment", flags.no_augment, "Train without random crops and flips");
  parser.number("--workers", flags.workers, 0, 1024,
                "Threads of each rank that decode images (default: the cores that training leaves "
                "free, from 2 to 32)");
  parser.count("--max-bad-samples", flags.max_bad_samples, 0,
               "Unreadable images that a rank may skip in an epoch");
  parser.check([&flags] {
    if (flags.data.empty()) throw Error("--data is missing; name the folder of a data set");
    if (flags.val_fraction && !(flags.val_data.empty() && flags.val_split.empty()))
      throw Error("give --val-fraction or else --val-data and --val-split, not both");
  });
}

}  // namespace

void add_flags(FlagParser& parser, ImageFlags& flags) {
  parser.add_missing([&] { add_image_flags(parser, flags); });
}

ImageData open_image_data(const World& world, const Flags& flags, const ImageFlags& images,
                          const std::optional<models::PretrainedResNet>& pretrained) {
  const bool as_rgb = pretrained && pretrained->config.channels == 3;
  const auto request = with_available_split({images, flags.eval_only, flags.out, as_rgb});
  auto training = open_labelled(request.data, request.split, request);
  require_two_classes(training, request);
  if (flags.eval_only && !flags.allow_changes)
    detail::check_saved_classes(flags.out, training.classes());
  const auto validation = open_validation(world, training, request);

  auto data =
      pretrained ? describe_task(training, request, *pretrained) : describe_task(training, request);
  data.training =
      training.with(images.no_augment ? plain_transforms(data) : random_transforms(data, training));
  if (validation) data.validation = validation->with(plain_transforms(data));
  data.loader.workers = images.workers.value_or(vision::default_workers(world));
  data.loader.max_bad_samples = images.max_bad_samples;
  data.summary = detail::concat(
      training.format(), ": ", training.size(), " images to train on and ",
      validates_on_training(request) ? "the same " : "", validation ? validation->size() : 0,
      " to validate on, in ", data.classes.size(), " classes, at ", data.image_size, " x ",
      data.image_size, ", with ", data.loader.workers, " worker(s) per rank");
  return data;
}

std::string classifier_json(const ImageData& data, const std::string& model) {
  const detail::OrderedJson description = {
      {"model", model},          {"channels", data.channels},   {"resize", data.resize},
      {"crop", data.image_size}, {"mean", data.normalize.mean}, {"std", data.normalize.std},
      {"classes", data.classes}};
  return detail::dump_json(description, 2) + '\n';
}

}  // namespace tandem::train
