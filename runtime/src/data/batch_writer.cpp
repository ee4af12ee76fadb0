#include "data/batch_writer.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <new>
#include <span>
#include <utility>

#include "data/fields.h"
#include "data/source_error.h"
#include "failure.h"

namespace tandem::detail {
namespace {

// Moves the rows together until they are as long as the longest, and pads the shorter ones.
at::Tensor pad(const at::Tensor& memory, const Field& field, std::span<const std::int64_t> lengths,
               double padding) {
  const auto longest = std::ranges::max(lengths);
  const auto item = item_bytes(field);
  const auto filler = memory.new_full({longest * item / memory.element_size()}, padding);
  auto* const data = static_cast<std::byte*>(memory.data_ptr());
  for (std::int64_t row = 0; row < std::ssize(lengths) && longest * item > 0; ++row) {
    auto* const to = data + (row * longest * item);
    std::memmove(to, data + (row * full_length(field) * item), lengths[row] * item);
    std::memcpy(to + (lengths[row] * item), filler.const_data_ptr(),
                (longest - lengths[row]) * item);
  }
  auto shape = memory.sizes().vec();
  shape[0] = std::ssize(lengths);
  shape[1] = longest;
  return memory.view(-1).narrow(0, 0, shape[0] * filler.numel()).view(shape).variable_data();
}

}  // namespace

BatchWriter::BatchWriter(std::shared_ptr<const Dataset> dataset, Sampler sampler,
                         const LoaderOptions& options, std::optional<ProcessGroup> context)
    : dataset_(std::move(dataset)),
      sampler_(std::move(sampler)),
      skips_(options.max_bad_samples > 0),
      collate_(options.collate),
      fields_(dataset_->fields()),
      layout_(fields_),
      context_(std::move(context)),
      part_padding_(options.split_padding) {
  for (auto& field : layout_) {
    if (c10::isFloatingType(field.dtype)) field.dtype = options.float_dtype.value_or(field.dtype);
  }
  for (const auto& field : fields_) {
    if (!field.padding) continue;
    layout_.push_back({.name = "lengths", .dtype = at::kLong});
    part_padding_[field.name] = *field.padding;
  }
  layout_.push_back({.name = "weights"});
  if (context_ && !collate_) length_to_split(fields_, context_->size());
}

void BatchWriter::read(Sampler::Place place, std::int64_t begin, std::int64_t end,
                       const std::vector<at::Tensor>& memory, std::vector<SampleReport>& reports,
                       const std::function<bool()>& stop) const {
  const at::NoGradGuard no_grad;
  if (sampler_.packer) return read_packed(place, begin, end, memory, reports, stop);
  Sample sample(fields_);
  // A field that is delivered in another dtype is read into one row of its own dtype first.
  std::vector<at::Tensor> unconverted(fields_.size());
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    if (fields_[i].dtype != layout_[i].dtype)
      unconverted[i] = at::zeros(fields_[i].shape, fields_[i].dtype);
  }
  for (auto row = begin; row < end && !stop(); ++row) {
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      sample.targets_[i].data = unconverted[i].defined()
                                    ? static_cast<std::byte*>(unconverted[i].data_ptr())
                                    : static_cast<std::byte*>(memory[i].data_ptr()) +
                                          (row * full_length(fields_[i]) * item_bytes(fields_[i]));
    }
    const auto pick = sampler_.pick(place, row);
    const auto sample_error = read_sample(pick, sample);
    if (!sample_error.empty()) {
      read_substitute(pick.position, sample_error, sample);
      if (!pick.filler) reports[row].error = sample_error;
    }
    for (std::size_t i = 0, lengths = fields_.size(); i < fields_.size(); ++i) {
      if (unconverted[i].defined()) memory[i][row].copy_(unconverted[i]);
      if (fields_[i].padding)
        memory[lengths++].data_ptr<std::int64_t>()[row] = sample.targets_[i].length;
    }
    memory.back().data_ptr<float>()[row] = pick.filler || !sample_error.empty() ? 0 : 1;
  }
}

std::string BatchWriter::read_sample(const Sampler::Pick& pick, Sample& sample) const {
  sample.seed_ = pick.seed;
  sample.document_starts_.clear();
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    sample.targets_[i].length = full_length(fields_[i]);
    sample.targets_[i].tensor.reset();
  }
  const auto sample_error = [&] {
    return concat("sample ", pick.index, ": ", cause_of(std::current_exception()));
  };
  try {
    dataset_->read(pick.index, sample);
  } catch (const SourceError&) {
    std::throw_with_nested(Error("[DataLoader] ", sample_error()));
  } catch (const std::bad_alloc&) {
    std::throw_with_nested(Error("[DataLoader] ", sample_error()));
  } catch (...) {
    if (skips_) return sample_error();
    std::throw_with_nested(Error("[DataLoader] ", sample_error()));
  }
  return {};
}

// A real sample, unlike zeros, is sure to give a finite loss and harmless batch statistics. The
// strides grow, to get past a whole run of bad ones.
void BatchWriter::read_substitute(std::int64_t position, const std::string& sample_error,
                                  Sample& sample) const {
  for (std::int64_t stride = 1; stride < std::int64_t{1} << 40; stride += 1 + (stride / 2)) {
    if (read_sample(sampler_.at(position + stride), sample).empty()) return;
  }
  throw Error("[DataLoader] no good sample was found to stand in for ", sample_error);
}

Batch BatchWriter::stack(const std::vector<at::Tensor>& memory, std::int64_t rows) const {
  const auto first_rows = [&](std::size_t i) {
    return memory[i].narrow(0, 0, rows).variable_data();
  };
  Batch batch;
  batch.weights_ = first_rows(memory.size() - 1);
  for (std::size_t i = 0, lengths = fields_.size(); i < fields_.size(); ++i) {
    auto& entry = batch.entries_.emplace_back(Batch::Entry{.name = fields_[i].name});
    if (const auto padding = fields_[i].padding) {
      entry.lengths = first_rows(lengths++);
      const std::span each(entry.lengths.const_data_ptr<std::int64_t>(), rows);
      entry.tensor = pad(memory[i], layout_[i], each, *padding);
    } else {
      entry.tensor = first_rows(i);
    }
  }
  return batch;
}

void BatchWriter::finish(Sampler::Place place, const std::vector<at::Tensor>& memory,
                         Delivery& delivery) const {
  const c10::InferenceMode ordinary_tensors(false);
  const at::NoGradGuard no_grad;
  const auto& reports = delivery.reports;
  auto batch = sampler_.packer ? join(place, memory, reports) : stack(memory, std::ssize(reports));
  try {
    if (collate_) collate_(batch);
  } catch (...) {
    std::throw_with_nested(Error("[DataLoader] collate: ", cause_of(std::current_exception())));
  }
  if (context_) {
    delivery.checksum = checksum_of(batch);
    keep_own_part(batch, *context_);
  }
  for (auto& entry : batch.entries_) {
    const auto field = std::ranges::find(fields_, entry.name, &Field::name);
    if (field == fields_.end() || entry.tensor.scalar_type() != at::kLong) continue;
    if (const auto padding = field->padding)
      entry.unpadded =
          entry.tensor.ne(static_cast<std::int64_t>(*padding)).count_nonzero().item<std::int64_t>();
  }
  delivery.batch = std::move(batch);
}

}  // namespace tandem::detail
