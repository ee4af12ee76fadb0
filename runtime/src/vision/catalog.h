#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"
#include "tandem/error.h"
#include "vision/formats/annotations.h"
#include "vision/image.h"

namespace tandem::vision::detail {

/// Millions of names, without an allocation for each.
class Names {
 public:
  void add(std::string_view name);
  std::int64_t size() const { return std::ssize(ends_); }
  std::string_view operator[](std::int64_t index) const;

 private:
  std::string letters_;
  std::vector<std::size_t> ends_;
};

/// Images that lie at equal distances in one file, or in what was unpacked from it.
struct ImageArray {
  std::filesystem::path path;
  /// Null if the images are in `bytes`.
  std::shared_ptr<const tandem::detail::InputFile> file;
  std::string bytes;
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  std::int64_t count = 0;
};

/// Integers that every sample has, and that transforms leave alone.
struct Column {
  std::string name;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> values;
};

/// One split of a data set: where its images are, and all that is known without decoding them.
struct Catalog {
  std::int64_t size() const;
  /// Where an image comes from, for messages.
  std::string origin(std::int64_t index) const;
  /// The image, which refers to `buffer`. Errors name the file.
  std::unique_ptr<Image> open(std::int64_t index, std::vector<char>& buffer) const;
  /// Checkpoints store it, so it must never change. Of image files it takes only the names, so that
  /// a run can go on after a damaged one is replaced.
  std::uint64_t fingerprint() const;
  /// A hash of the path of each file that holds images, the same however its folder is reached.
  std::vector<std::uint64_t> file_ids() const;

  std::string format;
  std::vector<std::string> classes;

  // The images are either files in a folder, or arrays.
  std::filesystem::path folder;
  Names files;
  /// One of them whose name already tells that it is not decoded; empty if none does.
  std::filesystem::path undecodable;
  std::vector<ImageArray> arrays;
  PlaneLayout layout;

  /// -1 for an image that has no label. Empty in sets that have boxes.
  std::vector<std::int32_t> labels;
  std::vector<Column> columns;
  /// The same number of x, y pairs for each image.
  std::vector<float> landmarks;
  /// For each landmark, the one that it becomes in a mirror.
  std::vector<int> mirrored_landmarks;

  /// For each image, or empty.
  std::vector<Annotation> annotations;
  /// What the set calls a box's flag.
  std::string flag;
  /// COCO's id of each class.
  std::vector<std::int64_t> category_ids;
  /// Where boxes, landmarks and columns were read from, which the fingerprint does not cover.
  std::vector<std::string> annotation_files;
};

/// `path`, absolute and without links if it exists.
std::filesystem::path real_path(const std::filesystem::path& path);

/// An image file, which refers to `buffer`. Errors name the file.
std::unique_ptr<Image> open_image_file(const std::filesystem::path& path,
                                       std::vector<char>& buffer);

/// Runs `action`, and starts its errors with the file that `name()` gives.
template <typename Name, typename Action>
auto with_file_name(const Name& name, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error("cannot read '", name(), "': ", error.what());
  }
}

}  // namespace tandem::vision::detail
