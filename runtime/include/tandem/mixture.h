#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/dataset.h"

namespace tandem {

/// Data sets with the same fields, numbered one after the other and read interleaved. Each goes
/// through its own samples, all before any comes again. All calls are local.
class Mixture final : public Dataset {
 public:
  /// Source i gives the share `weights[i]` / (their sum) of any stretch of samples. Without
  /// weights, an epoch has each sample once. A field that any source pads may differ in its first
  /// dimension, and is padded for all.
  explicit Mixture(std::vector<std::shared_ptr<const Dataset>> sources,
                   const std::vector<double>& weights = {});

  std::int64_t size() const override { return starts_.back(); }
  std::vector<Field> fields() const override { return fields_; }
  void read(std::int64_t index, const Sample& sample) const override;
  std::optional<std::int64_t> label(std::int64_t index) const override;
  std::string fingerprint() const override;
  std::shared_ptr<const Order> order() const override;
  std::vector<DataFile> data_files() const override;
  std::optional<std::int64_t> sample_length(std::int64_t index) const override;

 private:
  /// The source, and the index there.
  std::pair<std::size_t, std::int64_t> locate(std::int64_t index) const;

  std::vector<std::shared_ptr<const Dataset>> sources_;
  std::vector<std::vector<Field>> fields_by_source_;
  std::vector<Field> fields_;
  std::vector<std::int64_t> starts_ = {0};
  std::vector<std::int64_t> shares_;
};

}  // namespace tandem
