#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/sequence_split.h"

namespace tandem {
namespace detail {
class BatchWriter;
class Slot;
}  // namespace detail

/// One micro-batch, on the device. Tensors that are kept are never overwritten.
class Batch {
 public:
  /// The field's samples, stacked.
  const at::Tensor& operator[](std::string_view field) const;
  /// Each sample's own first dimension in a field that has padding; int64.
  const at::Tensor& lengths(std::string_view field) const;
  bool has_lengths(std::string_view field) const { return find(field).lengths.defined(); }
  /// How many elements of an int64 field differ from its padding, such as the targets that count.
  /// It waits for no device. Nothing for other fields, and after `set` outside `collate`.
  std::optional<std::int64_t> count_unpadded(std::string_view field) const {
    return find(field).unpadded;
  }
  std::int64_t size() const { return weights_.size(0); }
  /// For each sample 1, or 0 if it only fills the last batch or stands in for a bad sample; fp32.
  const at::Tensor& weights() const { return weights_; }
  /// With `LoaderOptions::pack`, the lengths of the documents that fill the row, for
  /// `nn::AttentionOptions`; any padding is the last. They are on the host. Otherwise empty.
  const std::vector<std::int64_t>& documents() const { return documents_; }
  /// With a `LoaderOptions::context_size` above 1, which part of the rows the fields hold, for
  /// `nn::AttentionOptions`. `count_unpadded` is then of that part, while `lengths`, `weights` and
  /// `documents` are of the whole rows, and the same on all members of the group.
  const std::optional<SequenceSplit>& split() const { return split_; }
  /// Adds or replaces a field, in `LoaderOptions::collate`.
  void set(std::string_view field, at::Tensor tensor);

 private:
  friend class detail::BatchWriter;
  friend class detail::Slot;
  struct Entry {
    std::string name;
    at::Tensor tensor;
    at::Tensor lengths;
    std::optional<std::int64_t> unpadded;
  };

  const Entry& find(std::string_view field) const;

  std::list<Entry> entries_;  // so that references outlast `set`
  at::Tensor weights_;
  std::vector<std::int64_t> documents_;
  std::optional<SequenceSplit> split_;
};

}  // namespace tandem
