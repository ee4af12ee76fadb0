#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "data/fields.h"
#include "io/text.h"
#include "tandem/dataset.h"
#include "tandem/error.h"

namespace tandem {
namespace {

std::size_t index_of(const std::vector<Field>& fields, std::string_view name) {
  const auto field = std::ranges::find(fields, name, &Field::name);
  if (field != fields.end()) return field - fields.begin();
  throw Error("[Sample] there is no field '", name, "'; the data set has ",
              detail::quoted_list(std::views::transform(fields, &Field::name)));
}

}  // namespace

Sample::Sample(const std::vector<Field>& fields, std::vector<at::Tensor> tensors,
               std::uint64_t seed)
    : fields_(fields), seed_(seed) {
  if (tensors.size() != fields.size())
    throw Error("[Sample] got ", tensors.size(), " tensors for ", fields.size(), " fields");
  for (std::size_t i = 0; i < fields.size(); ++i) {
    auto& tensor = tensors[i];
    if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.sizes() != fields[i].shape ||
        tensor.scalar_type() != fields[i].dtype) {
      throw Error("[Sample] ", detail::describe(fields[i]),
                  " needs a contiguous CPU tensor of that shape and dtype");
    }
    targets_.push_back({.data = static_cast<std::byte*>(tensor.data_ptr()),
                        .length = detail::full_length(fields[i]),
                        .owner = std::move(tensor)});
  }
}

const at::Tensor& Sample::operator[](std::string_view field) const {
  const auto i = index_of(fields_, field);
  auto& target = targets_[i];
  if (!target.tensor.defined()) {
    auto shape = fields_[i].shape;
    if (!shape.empty()) shape.front() = target.length;
    target.tensor =
        at::from_blob(target.data, shape, [owner = target.owner](void*) {}, fields_[i].dtype);
  }
  return target.tensor;
}

std::span<std::byte> Sample::bytes(std::string_view field, at::ScalarType dtype) const {
  const auto i = index_of(fields_, field);
  if (dtype != fields_[i].dtype)
    throw Error("[Sample] ", detail::describe(fields_[i]), " cannot be written as ", dtype);
  return {targets_[i].data,
          static_cast<std::size_t>(targets_[i].length * detail::item_bytes(fields_[i]))};
}

void Sample::set_length(std::string_view field, std::int64_t length) const {
  const auto i = index_of(fields_, field);
  if (!fields_[i].padding) {
    throw Error("[Sample] ", detail::describe(fields_[i]),
                " has a fixed length; set its padding to let that vary");
  }
  if (length < 0 || length > fields_[i].shape.front()) {
    throw Error("[Sample] a length of ", length, " does not fit ", detail::describe(fields_[i]),
                "; raise its first dimension");
  }
  targets_[i].length = length;
  if (targets_[i].tensor.defined()) {
    targets_[i].tensor.reset();
    (*this)[field];  // references that the caller has taken stay good
  }
}

void Sample::start_document(std::int64_t position) const {
  if (const auto last = document_starts_.empty() ? 0 : document_starts_.back(); position <= last) {
    throw Error("[Sample] a document cannot start at ", position,
                ", since the one before starts at ", last);
  }
  document_starts_.push_back(position);
}

std::int64_t Sample::length(std::string_view field) const {
  return targets_[index_of(fields_, field)].length;
}

}  // namespace tandem
