#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/dataset.h"
#include "tandem/tar_dataset.h"
#include "tandem/transforms.h"
#include "tandem/world.h"

/// Images. Link `tandem::vision` for these. All calls are local to a rank.
namespace tandem::vision {
namespace detail {
class Source;
}

struct ImageOptions {
  /// One of `image_splits(path)`. "train" and "val" also stand for names such as "val2017".
  std::string split = "train";
  std::vector<Transform> transforms;
  /// Another label than the usual one: "coarse" for CIFAR-100, or an attribute's name for CelebA.
  std::string label;
  /// Annotations in COCO's format. `path` is then the folder of images, and `split` is not used.
  std::filesystem::path annotations;
  /// How WebDataset shards are shuffled and fetched.
  TarOptions shards;
  /// Whether images are turned upright as their EXIF orientation says. If unset, one with boxes or
  /// landmarks is taken as it was annotated, and is a bad sample if that cannot be told; the others
  /// are taken as stored.
  std::optional<bool> apply_exif;
  /// Refuses class folders with BMP, PGM, PPM or TIFF files at once, and not only when such a file
  /// is read. For a loader that may skip no bad samples.
  bool refuse_undecodable = false;
  /// Gives a grey set such as MNIST three equal channels, for a model that was trained on colour.
  bool as_rgb = false;
};

/// An image data set as torchvision leaves it on disk, detected from its files; or WebDataset
/// shards, named as for a `TarDataset`.
///
/// The field "image" is fp32, channels × height × width, from 0 to 1 unless normalised. If the
/// transforms fix no size, all images must come out as large as the first. The field "label" is
/// int64. COCO and Pascal VOC have the padded fields "boxes" and "labels" instead.
class ImageDataset final : public Dataset {
 public:
  explicit ImageDataset(const std::filesystem::path& path, const ImageOptions& options = {});

  /// What was detected, such as "CIFAR-10".
  const std::string& format() const;
  /// The classes' names, by label.
  const std::vector<std::string>& classes() const;
  /// The same samples under other transforms.
  ImageDataset with(std::vector<Transform> transforms) const;
  /// Two parts, of which the second is a `fraction` of the samples, spread evenly over them. Each
  /// gets at least one.
  std::pair<ImageDataset, ImageDataset> split(double fraction) const;
  /// Whether both read images from the same file or shard. Copies are not seen, and a part from
  /// `split` counts as its whole.
  bool shares_files_with(const ImageDataset& other) const;

  std::int64_t size() const override;
  std::vector<Field> fields() const override;
  void read(std::int64_t index, const Sample& sample) const override;
  std::optional<std::int64_t> label(std::int64_t index) const override;
  std::string fingerprint() const override;
  std::shared_ptr<const Order> order() const override;
  std::vector<DataFile> data_files() const override;

 private:
  void set_transforms(std::vector<Transform> transforms);
  std::int64_t in_source(std::int64_t index) const;

  std::shared_ptr<const detail::Source> source_;
  /// Null for all of the source's samples.
  std::shared_ptr<const std::vector<std::int64_t>> chosen_;
  std::vector<Transform> transforms_;
  int height_ = 0;
  int width_ = 0;
};

/// The splits of the data set at `path`. One that is not divided has "train" only, and one that
/// has only held-out splits has no "train".
std::vector<std::string> image_splits(const std::filesystem::path& path,
                                      const StorageOptions& storage = {});

/// `LoaderOptions::workers` for images: the cores of this rank that training leaves free, from 2
/// to 32.
int default_workers(const World& world);

/// For a data set of your own: decodes a JPEG, PNG or WebP file and transforms it into `to`, a
/// contiguous fp32 CPU tensor of 3 × height × width. `seed` decides the random transforms. Boxes or
/// points of your own are not moved, and EXIF orientation is not applied.
void load_image(const std::filesystem::path& file, const std::vector<Transform>& transforms,
                std::uint64_t seed, const at::Tensor& to);

}  // namespace tandem::vision
