#include "data.h"

#include <algorithm>
#include <set>
#include <utility>

#include "saved_run.h"
#include "tandem/error.h"
#include "tandem/log.h"
#include "tandem/vision.h"
#include "training/text.h"

namespace images {
namespace {

namespace vision = tandem::vision;
using tandem::Error;
using training::concat;
using vision::ImageDataset;

// Up to this side, images are taken whole; larger ones are photographs, to be cropped.
constexpr std::int64_t kSmall = 128;

tandem::StorageOptions storage_options(const Flags& flags) {
  return {.allow_missing_shards = flags.allow_missing_shards};
}

ImageDataset open_labelled(const std::string& path, const std::string& split, const Flags& flags) {
  ImageDataset images(path, {.split = split,
                             .label = flags.label,
                             .shards = {.storage = storage_options(flags)},
                             .refuse_undecodable = flags.max_bad_samples == 0});
  for (std::int64_t i = 0; i < images.size(); ++i) {
    if (images.label(i).value_or(-1) >= 0) continue;
    throw Error("image ", i, " in the split '", split, "' of this ", images.format(),
                " data has no class, so it cannot serve for classifying");
  }
  return images;
}

void require_two_classes(const ImageDataset& images, const Flags& flags) {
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
std::string find_validation_split(const std::string& path, const Flags& flags) {
  const auto splits = vision::image_splits(path, storage_options(flags));
  for (const char* name : {"val", "valid", "validation", "dev", "eval", "test"}) {
    if (std::ranges::find(splits, name) != splits.end()) return name;
  }
  return {};
}

// --eval-only trains on nothing, so held-out images serve where there are no others.
Flags with_available_split(Flags flags) {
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
std::string validation_split(const Flags& flags) {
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
bool validates_on_training(const Flags& flags) {
  const auto split = validation_split(flags);
  if (split != flags.split || !(flags.val_data.empty() || flags.val_data == flags.data))
    return false;
  return flags.eval_only || !flags.val_split.empty() || split == "train";
}

/// May take the images from `training`.
std::optional<ImageDataset> open_validation(const tandem::World& world, ImageDataset& training,
                                            const Flags& flags) {
  if (flags.val_fraction == 0) return std::nullopt;
  const auto split = validation_split(flags);
  if (split.empty()) {
    auto [most, rest] = training.split(flags.val_fraction.value_or(0.05));
    if (flags.eval_only) check_saved_part(flags.out, training.fingerprint(), most.fingerprint());
    training = std::move(most);
    return rest;
  }
  if (training.format() == "CelebA" && (flags.label.empty() || flags.label == "identity") &&
      flags.val_split.empty() && flags.val_data.empty()) {
    if (world.rank() == 0) {
      tandem::log::warning(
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

Task make_task(const ImageDataset& images, const Flags& flags) {
  const auto shape = images.fields()[0].shape;
  const auto side = std::min(shape[1], shape[2]);
  Task task{images.classes(), shape[0]};
  task.image_size =
      flags.image_size.value_or(side <= kSmall ? std::max(8, static_cast<int>(side)) : 224);
  task.resize = side <= kSmall ? task.image_size : task.image_size * 8 / 7;
  task.normalize = {{0.5}, {0.5}};
  if (task.channels == 3) task.normalize = {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
  return task;
}

std::vector<vision::Transform> plain_transforms(const Task& task) {
  return {vision::Resize{task.resize}, vision::CenterCrop{task.image_size}, task.normalize};
}

std::vector<vision::Transform> random_transforms(const Task& task, const std::string& format) {
  const int side = task.image_size;
  std::vector<vision::Transform> transforms = {vision::RandomResizedCrop{side}};
  if (task.resize == side) {
    // Grey sets are centred with care, and need less of a shift.
    const int padding = side / (task.channels == 1 ? 16 : 8);
    transforms = {vision::Resize{side}, vision::RandomCrop{side, padding}};
  }
  if (format != "MNIST" && format != "SVHN") transforms.emplace_back(vision::RandomFlip{});
  transforms.emplace_back(task.normalize);
  return transforms;
}

}  // namespace

Data open_data(tandem::World& world, const Flags& given) {
  const Flags flags = with_available_split(given);
  auto training = open_labelled(flags.data, flags.split, flags);
  require_two_classes(training, flags);
  if (flags.eval_only && !flags.allow_changes) check_saved_classes(flags.out, training.classes());
  const auto validation = open_validation(world, training, flags);
  const Task task = make_task(training, flags);
  const auto transforms =
      flags.no_augment ? plain_transforms(task) : random_transforms(task, training.format());

  const std::int64_t ranks = world.size();
  const std::int64_t batch = flags.global_batch.value_or((128 + ranks - 1) / ranks * ranks);
  const auto epochs = flags.epochs.value_or(kDefaultEpochs);
  const auto steps = flags.last_step.value_or(((epochs * training.size()) + batch - 1) / batch);
  tandem::LoaderOptions options{.global_batch = batch,
                                .micro_batch = flags.micro_batch,
                                .shuffle = !flags.no_shuffle,
                                .seed = static_cast<std::uint64_t>(flags.seed),
                                .workers = flags.workers.value_or(vision::default_workers(world)),
                                .steps = steps,
                                .last_batch = tandem::LastBatch::kWrap,
                                .max_bad_samples = flags.max_bad_samples,
                                .uneven_shares = flags.resumes()};
  const auto summary =
      concat(training.format(), ": ", training.size(), " images to train on and ",
             validates_on_training(flags) ? "the same " : "", validation ? validation->size() : 0,
             " to validate on, in ", task.classes.size(), " classes, at ", task.image_size, " x ",
             task.image_size, ", with ", options.workers, " worker(s) per rank");
  Data data{task, summary, steps, {world, training.with(transforms), options}};
  if (validation) {
    options.shuffle = false;
    options.steps = 0;
    options.last_batch = tandem::LastBatch::kFill;
    data.validation.emplace(world, validation->with(plain_transforms(task)), options);
  }
  return data;
}

}  // namespace images
