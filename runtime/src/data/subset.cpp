#include "tandem/subset.h"

#include <algorithm>
#include <utility>

#include "data/checks.h"
#include "data/order.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem {

Subset::Subset(std::shared_ptr<const Dataset> dataset, std::vector<std::int64_t> indices)
    : dataset_(std::move(dataset)), indices_(std::move(indices)) {
  if (!dataset_) throw Error("[Subset] the data set is null");
  const auto size = dataset_->size();
  for (const auto index : indices_) {
    if (index < 0 || index >= size)
      throw Error("[Subset] index ", index, " is outside the data set; use 0 to ", size - 1);
  }
}

Subset Subset::with_labels(std::shared_ptr<const Dataset> dataset,
                           std::vector<std::int64_t> labels) {
  if (!dataset) throw Error("[Subset] the data set is null");
  std::ranges::sort(labels);
  std::vector<std::int64_t> indices;
  bool has_labels = false;
  for (std::int64_t index = 0, size = dataset->size(); index < size; ++index) {
    const auto label = dataset->label(index);
    has_labels = has_labels || label;
    if (label && std::ranges::binary_search(labels, *label)) indices.push_back(index);
  }
  if (!has_labels)
    throw Error("[Subset] the data set gives no labels; override Dataset::label, or give indices");
  if (indices.empty())
    throw Error("[Subset] no sample has one of the labels ", at::IntArrayRef(labels));
  return {std::move(dataset), std::move(indices)};
}

std::int64_t Subset::original(std::int64_t index) const {
  detail::check_index("Subset", index, size());
  return indices_[index];
}

void Subset::read(std::int64_t index, const Sample& sample) const {
  dataset_->read(original(index), sample);
}

std::optional<std::int64_t> Subset::label(std::int64_t index) const {
  return dataset_->label(original(index));
}

std::optional<std::int64_t> Subset::sample_length(std::int64_t index) const {
  return dataset_->sample_length(original(index));
}

std::string Subset::fingerprint() const {
  std::uint64_t hash = 0;
  for (const auto index : indices_) hash = detail::combine(hash, index);
  return detail::concat("chosen as ", std::hex, hash, std::dec, " from ", dataset_->size(),
                        " samples ", dataset_->fingerprint());
}

std::shared_ptr<const Order> Subset::order() const {
  const auto whole = dataset_->order();
  return whole ? detail::subset_order(*whole, indices_) : nullptr;
}

std::vector<DataFile> Subset::data_files() const { return dataset_->data_files(); }

}  // namespace tandem
