#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/dataset.h"
#include "tandem/vision.h"
#include "vision/catalog.h"
#include "vision/image.h"
#include "vision/plan.h"

namespace tandem::vision::detail {

/// Where an ImageDataset's samples come from.
class Source {
 public:
  virtual ~Source() = default;
  virtual std::int64_t size() const = 0;
  /// For messages.
  virtual std::string origin(std::int64_t index) const = 0;
  /// The image refers to `buffer`. Errors name the file.
  virtual std::unique_ptr<Image> open(std::int64_t index, std::vector<char>& buffer) const = 0;
  /// Writes `fields`.
  virtual void annotate(std::int64_t index, const Plan& plan, const Sample& sample) const = 0;
  virtual std::optional<std::int64_t> label(std::int64_t index) const = 0;
  virtual std::shared_ptr<const Order> order() const = 0;
  virtual std::vector<DataFile> data_files() const = 0;
  /// Equal for a file that two sources both read.
  virtual std::vector<std::uint64_t> file_ids() const = 0;

  std::string format;
  std::vector<std::string> classes;
  int channels = 3;
  /// All but the image.
  std::vector<Field> fields;
  std::string fingerprint;
};

std::shared_ptr<const Source> catalog_source(Catalog catalog, const ImageOptions& options);
std::shared_ptr<const Source> shard_source(const std::string& pattern, const ImageOptions& options);

}  // namespace tandem::vision::detail
