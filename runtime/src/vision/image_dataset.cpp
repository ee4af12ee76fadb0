#include <algorithm>
#include <cmath>
#include <cstdint>
#include <ios>
#include <ranges>
#include <utility>

#include "data/checks.h"
#include "data/order.h"
#include "data/source_error.h"
#include "data/split.h"
#include "io/checksum.h"
#include "io/text.h"
#include "tandem/error.h"
#include "tandem/log.h"
#include "tandem/vision.h"
#include "vision/catalog.h"
#include "vision/plan.h"
#include "vision/readers/detect.h"
#include "vision/readers/reader.h"
#include "vision/readers/shards.h"
#include "vision/render.h"
#include "vision/source.h"
#include "vision/workers.h"
#include "world_state.h"

namespace tandem::vision {
namespace {

using detail::Extent;
using detail::Plan;

std::vector<char>& file_buffer() {
  thread_local std::vector<char> buffer;
  return buffer;
}

template <typename Action>
auto with_dataset_name(const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error("[ImageDataset] ", error.what());
  }
}

std::shared_ptr<const detail::Source> open_shards(const std::string& pattern,
                                                  const ImageOptions& options) {
  if (!options.label.empty()) throw Error("label is '", options.label, "'; shards have only cls");
  const auto splits = detail::split_shards(pattern, options.shards.storage);
  const auto split = splits.find(options.split);
  if (split != splits.end()) return detail::shard_source(split->second, options);
  throw Error("the shards have no split '", options.split, "', only ",
              tandem::detail::quoted_list(std::views::keys(splits)),
              "; ask for one of those, or name the shards themselves");
}

std::shared_ptr<const detail::Source> open_source(const std::filesystem::path& path,
                                                  const ImageOptions& options) {
  if (options.annotations.empty() && detail::are_shards(path)) return open_shards(path, options);
  auto catalog = options.annotations.empty()
                     ? detail::read_catalog(path, options.split, options.label)
                     : detail::read_coco(path, options.annotations);
  if (catalog.size() == 0) {
    throw Error("'", path.string(), "' has no images in the split '", options.split, "'");
  }
  if (!catalog.undecodable.empty()) {
    const auto file = catalog.undecodable.string();
    if (options.refuse_undecodable) {
      throw Error("'", file,
                  "' is not a JPEG, PNG or WebP file; convert or remove all such files, "
                  "or let bad samples be skipped");
    }
    log::warning("[ImageDataset] only JPEG, PNG and WebP are decoded, so files such as '" + file +
                 "' will be bad samples");
  }
  return detail::catalog_source(std::move(catalog), options);
}

void require_extent(const Plan& plan, Extent wanted) {
  if (plan.output() == wanted) return;
  throw Error("it comes out as ", plan.output().height, " x ", plan.output().width, " pixels, not ",
              wanted.height, " x ", wanted.width,
              "; add a crop, or a Resize to a height and width");
}

// A bad file is left for the loader to report or skip, unless the first few are all bad.
Extent first_output(const detail::Source& source, const std::vector<Transform>& transforms) {
  for (std::int64_t index = 0;; ++index) {
    try {
      const auto extent = source.open(index, file_buffer())->extent();
      return detail::with_file_name([&] { return source.origin(index); },
                                    [&] { return Plan(transforms, extent, 0).output(); });
    } catch (const tandem::detail::SourceError&) {
      throw;
    } catch (const Error&) {
      if (index + 1 == std::min<std::int64_t>(source.size(), 16)) throw;
    }
  }
}

}  // namespace

ImageDataset::ImageDataset(const std::filesystem::path& path, const ImageOptions& options)
    : source_(with_dataset_name([&] { return open_source(path, options); })) {
  set_transforms(options.transforms);
}

void ImageDataset::set_transforms(std::vector<Transform> transforms) {
  detail::check_transforms(transforms, source_->channels);
  const auto extent = with_dataset_name([&] {
    const auto fixed = detail::fixed_output(transforms);
    return fixed ? *fixed : first_output(*source_, transforms);
  });
  transforms_ = std::move(transforms);
  height_ = extent.height;
  width_ = extent.width;
}

const std::string& ImageDataset::format() const { return source_->format; }
const std::vector<std::string>& ImageDataset::classes() const { return source_->classes; }

ImageDataset ImageDataset::with(std::vector<Transform> transforms) const {
  ImageDataset other = *this;
  other.set_transforms(std::move(transforms));
  return other;
}

std::pair<ImageDataset, ImageDataset> ImageDataset::split(double fraction) const {
  const auto all = size();
  const auto aside = tandem::detail::split_off("ImageDataset", all, fraction);
  auto kept = std::make_shared<std::vector<std::int64_t>>();
  auto taken = std::make_shared<std::vector<std::int64_t>>();
  // One from each of equal stretches, since most sets are sorted by class; and from anywhere in it,
  // since some go round the classes.
  for (std::int64_t stretch = 0, start = 0, rest = 0; stretch < aside; ++stretch) {
    const auto length = (all + rest) / aside;
    rest = (all + rest) % aside;
    const auto chosen = static_cast<std::int64_t>(tandem::detail::mix(stretch) % length);
    for (std::int64_t i = 0; i < length; ++i)
      (i == chosen ? taken : kept)->push_back(in_source(start + i));
    start += length;
  }
  std::pair parts(*this, *this);
  parts.first.chosen_ = std::move(kept);
  parts.second.chosen_ = std::move(taken);
  return parts;
}

bool ImageDataset::shares_files_with(const ImageDataset& other) const {
  auto theirs = other.source_->file_ids();
  std::ranges::sort(theirs);
  return std::ranges::any_of(source_->file_ids(),
                             [&](auto id) { return std::ranges::binary_search(theirs, id); });
}

std::int64_t ImageDataset::size() const { return chosen_ ? std::ssize(*chosen_) : source_->size(); }

std::int64_t ImageDataset::in_source(std::int64_t index) const {
  tandem::detail::check_index("ImageDataset", index, size());
  return chosen_ ? (*chosen_)[index] : index;
}

std::vector<Field> ImageDataset::fields() const {
  std::vector<Field> all = {{"image", {source_->channels, height_, width_}}};
  all.insert(all.end(), source_->fields.begin(), source_->fields.end());
  return all;
}

void ImageDataset::read(std::int64_t index, const Sample& sample) const {
  index = in_source(index);
  const auto to = sample.values<float>("image");
  if (std::ssize(to) != std::int64_t{source_->channels} * height_ * width_) {
    throw Error("[ImageDataset] the sample's field 'image' has another shape than fields() gives");
  }
  const auto image = source_->open(index, file_buffer());
  const auto plan =
      detail::with_file_name([&] { return source_->origin(index); },
                             [&] {
                               Plan made(transforms_, image->extent(), sample.seed());
                               require_extent(made, {width_, height_});
                               detail::render(*image, made, source_->channels, to.data());
                               return made;
                             });
  source_->annotate(index, plan, sample);
}

std::optional<std::int64_t> ImageDataset::label(std::int64_t index) const {
  return source_->label(in_source(index));
}

std::string ImageDataset::fingerprint() const {
  if (!chosen_) return source_->fingerprint;
  std::uint64_t hash = 0;
  for (const auto index : *chosen_) hash = tandem::detail::combine(hash, index);
  return tandem::detail::concat(source_->fingerprint, " part ", std::hex, hash);
}

std::shared_ptr<const Order> ImageDataset::order() const {
  const auto whole = source_->order();
  return whole && chosen_ ? whole->subset(*chosen_) : whole;
}

std::vector<DataFile> ImageDataset::data_files() const { return source_->data_files(); }

std::vector<std::string> image_splits(const std::filesystem::path& path,
                                      const StorageOptions& storage) {
  return with_dataset_name([&] {
    if (!detail::are_shards(path)) return detail::find_splits(path);
    std::vector<std::string> names;
    for (const auto& split : detail::split_shards(path, storage)) names.push_back(split.first);
    return names;
  });
}

int default_workers(const World& world) {
  return detail::workers_for(world.state()->placement().cores, world.device_kind(),
                             world.threads());
}

void load_image(const std::filesystem::path& file, const std::vector<Transform>& transforms,
                std::uint64_t seed, const at::Tensor& to) {
  if (!to.defined() || !to.is_cpu() || to.scalar_type() != at::kFloat || !to.is_contiguous() ||
      to.dim() != 3 || to.size(0) != 3 || to.numel() > 3 * detail::kMostPixels) {
    throw Error("[load_image] the tensor must be contiguous fp32 on the CPU, 3 x height x width");
  }
  detail::check_transforms(transforms, 3);
  const auto image = detail::open_image_file(file, file_buffer());
  detail::with_file_name([&] { return file.string(); },
                         [&] {
                           const Plan plan(transforms, image->extent(), seed);
                           require_extent(
                               plan, {static_cast<int>(to.size(2)), static_cast<int>(to.size(1))});
                           detail::render(*image, plan, 3, to.data_ptr<float>());
                         });
}

}  // namespace tandem::vision
