#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "data/sampler.h"
#include "tandem/data_loader.h"

namespace tandem::detail {

/// What came of reading one of a micro-batch's samples.
struct SampleReport {
  /// What is wrong with it, if it was skipped.
  std::string error;
  /// In a packed row, where the sample's second and later documents start.
  std::vector<std::int64_t> document_starts;
};

/// Turns samples into a micro-batch, in tensors that the caller provides. Thread-safe.
class BatchWriter {
 public:
  BatchWriter(std::shared_ptr<const Dataset> dataset, Sampler sampler,
              const LoaderOptions& options);

  /// The tensors that a row needs: the fields as delivered, the lengths of the padded ones, and
  /// the weights.
  const std::vector<Field>& layout() const { return layout_; }
  /// Reads rows `begin` to `end` of the micro-batch at `place`, until `stop` says so. `reports` has
  /// one for each of `Sampler::rows`.
  void read(Sampler::Place place, std::int64_t begin, std::int64_t end,
            const std::vector<at::Tensor>& memory, std::vector<SampleReport>& reports,
            const std::function<bool()>& stop) const;
  /// Pads and collates the rows, once all are read.
  Batch finish(Sampler::Place place, const std::vector<at::Tensor>& memory,
               const std::vector<SampleReport>& reports) const;

 private:
  Batch stack(const std::vector<at::Tensor>& memory, std::int64_t rows) const;
  // The same steps for a packed row.
  void read_packed(Sampler::Place place, std::int64_t begin, std::int64_t end,
                   const std::vector<at::Tensor>& memory, std::vector<SampleReport>& reports,
                   const std::function<bool()>& stop) const;
  void check_packed(std::int64_t index, const Sample& sample, std::int64_t length) const;
  Batch join(Sampler::Place place, const std::vector<at::Tensor>& memory,
             const std::vector<SampleReport>& reports) const;

  /// What is wrong with the sample, if it is bad and may be skipped.
  std::string read_sample(const Sampler::Pick& pick, Sample& sample) const;
  void read_substitute(std::int64_t position, const std::string& sample_error,
                       Sample& sample) const;

  std::shared_ptr<const Dataset> dataset_;
  Sampler sampler_;
  bool skips_;
  std::function<void(Batch&)> collate_;
  std::vector<Field> fields_;
  std::vector<Field> layout_;
};

}  // namespace tandem::detail
