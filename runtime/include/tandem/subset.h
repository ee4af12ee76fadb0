#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/dataset.h"

namespace tandem {

/// Some samples of another data set, numbered anew. All calls are local.
class Subset final : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> dataset, std::vector<std::int64_t> indices);
  /// The samples that have one of `labels`, which they keep. None is decoded to find them.
  static Subset with_labels(std::shared_ptr<const Dataset> dataset,
                            std::vector<std::int64_t> labels);

  std::int64_t size() const override { return std::ssize(indices_); }
  std::vector<Field> fields() const override { return dataset_->fields(); }
  void read(std::int64_t index, const Sample& sample) const override;
  std::optional<std::int64_t> label(std::int64_t index) const override;
  std::string fingerprint() const override;
  std::shared_ptr<const Order> order() const override;
  std::vector<DataFile> data_files() const override;
  std::optional<std::int64_t> sample_length(std::int64_t index) const override;

 private:
  std::int64_t original(std::int64_t index) const;

  std::shared_ptr<const Dataset> dataset_;
  std::vector<std::int64_t> indices_;
};

}  // namespace tandem
