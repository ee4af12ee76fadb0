#include "tandem/batch.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem {

const Batch::Entry& Batch::find(std::string_view field) const {
  const auto entry = std::ranges::find(entries_, field, &Entry::name);
  if (entry != entries_.end()) return *entry;
  throw Error("[DataLoader] there is no field '", field, "'; the batch has ",
              detail::quoted_list(std::views::transform(entries_, &Entry::name)));
}

const at::Tensor& Batch::operator[](std::string_view field) const { return find(field).tensor; }

const at::Tensor& Batch::lengths(std::string_view field) const {
  const auto& lengths = find(field).lengths;
  if (lengths.defined()) return lengths;
  throw Error("[DataLoader] field '", field, "' has no lengths, since it has no padding");
}

void Batch::set(std::string_view field, at::Tensor tensor) {
  if (!tensor.defined())
    throw Error("[DataLoader] field '", field, "' cannot be set to an undefined tensor");
  const auto entry = std::ranges::find(entries_, field, &Entry::name);
  if (entry == entries_.end()) {
    entries_.push_back({.name = std::string(field), .tensor = std::move(tensor)});
  } else {
    entry->tensor = std::move(tensor);
    entry->unpadded.reset();
  }
}

}  // namespace tandem
