// The part of BatchWriter that joins a micro-batch's samples into one row.
#include <ATen/ops/empty.h>

#include <utility>

#include "data/batch_writer.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// A packed row takes the memory of all of a slot's rows, one after the other.
at::Tensor part_of_row(const at::Tensor& memory, std::int64_t start, std::int64_t length) {
  return memory.flatten(0, 1).narrow(0, start, length);
}

}  // namespace

void BatchWriter::read_packed(Sampler::Place place, std::int64_t begin, std::int64_t end,
                              const std::vector<at::Tensor>& memory,
                              std::vector<SampleReport>& reports,
                              const std::function<bool()>& stop) const {
  // A sample is read apart first, or one that is longer than promised would overwrite the next.
  std::vector<at::Tensor> apart;
  apart.reserve(fields_.size());
  for (const auto& field : fields_) apart.push_back(at::empty(field.shape, field.dtype));
  Sample sample(fields_, apart, 0);
  const auto row = sampler_.packed_row(place);
  for (auto number = begin; number < end && number < std::ssize(row->parts) && !stop(); ++number) {
    const auto& part = row->parts[number];
    const auto pick = sampler_.at(place.step + part.sample);
    auto& report = reports[number];
    report.error = read_sample(pick, sample);
    if (report.error.empty()) {
      check_packed(pick.index, sample, part.length);
      report.document_starts = sample.document_starts_;
    }
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      const auto target = part_of_row(memory[i], part.start, part.length);
      if (report.error.empty()) {
        target.copy_(apart[i].narrow(0, 0, part.length));
      } else {
        target.fill_(fields_[i].padding.value_or(0));
      }
    }
  }
}

void BatchWriter::check_packed(std::int64_t index, const Sample& sample,
                               std::int64_t length) const {
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    if (sample.targets_[i].length == length) continue;
    throw Error("[DataLoader] sample ", index, " has a length of ", sample.targets_[i].length,
                " in field '", fields_[i].name, "', but its sample_length is ", length,
                "; packing needs them to be equal");
  }
  if (const auto& starts = sample.document_starts_; !starts.empty() && starts.back() >= length) {
    throw Error("[DataLoader] sample ", index, " starts a document at ", starts.back(),
                ", which is not below its length of ", length);
  }
}

Batch BatchWriter::join(Sampler::Place place, const std::vector<at::Tensor>& memory,
                        const std::vector<SampleReport>& reports) const {
  const auto row = sampler_.packed_row(place);
  Batch batch;
  bool counts = false;
  for (std::size_t number = 0; number < row->parts.size(); ++number) {
    const auto length = row->parts[number].length;
    if (length == 0) continue;
    std::int64_t start = 0;
    for (const auto next : reports[number].document_starts)
      batch.documents_.push_back(next - std::exchange(start, next));
    batch.documents_.push_back(length - start);
    counts = counts || reports[number].error.empty();
  }
  const auto padding = row->length - row->tokens;
  if (padding > 0) batch.documents_.push_back(padding);

  const auto single = [&](std::size_t i, std::int64_t value) {
    return memory[i].narrow(0, 0, 1).fill_(value).variable_data();
  };
  batch.weights_ = single(memory.size() - 1, counts ? 1 : 0);
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    part_of_row(memory[i], row->tokens, padding).fill_(fields_[i].padding.value_or(0));
    batch.entries_.push_back(
        {.name = fields_[i].name,
         .tensor = part_of_row(memory[i], 0, row->length).unsqueeze(0).variable_data(),
         .lengths = single(fields_.size() + i, row->tokens)});
  }
  return batch;
}

}  // namespace tandem::detail
