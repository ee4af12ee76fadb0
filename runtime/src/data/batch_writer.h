#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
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

/// A micro-batch, and what came of reading it.
struct Delivery {
  Batch batch;
  /// One for each of `Sampler::rows`.
  std::vector<SampleReport> reports;
  /// Of the whole rows, if they are split.
  std::string checksum;
};

/// Turns samples into a micro-batch, in tensors that the caller provides. Thread-safe.
class BatchWriter {
 public:
  /// With a `context` group, the batches are this rank's parts of the rows.
  BatchWriter(std::shared_ptr<const Dataset> dataset, Sampler sampler, const LoaderOptions& options,
              std::optional<ProcessGroup> context);

  /// The tensors that a row needs: the fields as delivered, the lengths of the padded ones, and
  /// the weights.
  const std::vector<Field>& layout() const { return layout_; }
  /// Reads rows `begin` to `end` of the micro-batch at `place`, until `stop` says so. `reports` has
  /// one for each of `Sampler::rows`.
  void read(Sampler::Place place, std::int64_t begin, std::int64_t end,
            const std::vector<at::Tensor>& memory, std::vector<SampleReport>& reports,
            const std::function<bool()>& stop) const;
  /// Pads, collates and splits the rows, once all are read and have their reports.
  void finish(Sampler::Place place, const std::vector<at::Tensor>& memory,
              Delivery& delivery) const;

 private:
  Batch stack(const std::vector<at::Tensor>& memory, std::int64_t rows) const;
  // The same steps for a packed row.
  void read_packed(Sampler::Place place, std::int64_t begin, std::int64_t end,
                   const std::vector<at::Tensor>& memory, std::vector<SampleReport>& reports,
                   const std::function<bool()>& stop) const;
  void check_packed(std::int64_t index, const Sample& sample, std::int64_t length) const;
  Batch join(Sampler::Place place, const std::vector<at::Tensor>& memory,
             const std::vector<SampleReport>& reports) const;

  // For split sequences.
  /// The one length of those `fields` that are no scalars. Throws unless they can be split.
  std::int64_t length_to_split(const std::vector<Field>& fields, int parts) const;
  static std::string checksum_of(const Batch& batch);
  void keep_own_part(Batch& batch, const ProcessGroup& context) const;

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
  std::optional<ProcessGroup> context_;
  /// By a field's name: its own padding, or else that of `LoaderOptions::split_padding`.
  std::map<std::string, double> part_padding_;
};

}  // namespace tandem::detail
