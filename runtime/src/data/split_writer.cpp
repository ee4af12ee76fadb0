// The part of BatchWriter that cuts this rank's part out of a micro-batch's rows.
#include <algorithm>
#include <string_view>

#include "data/batch_writer.h"
#include "data/fields.h"
#include "io/checksum.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {

std::int64_t BatchWriter::length_to_split(const std::vector<Field>& fields, int parts) const {
  const auto first =
      std::ranges::find_if(fields, [](const Field& field) { return !field.shape.empty(); });
  if (first == fields.end())
    throw Error(
        "[DataLoader] all fields are scalars, so there is no sequence to split; set context_size "
        "to 1");
  const auto length = full_length(*first);
  for (const auto& field : fields) {
    if (field.shape.empty()) continue;
    if (full_length(field) != length) {
      throw Error("[DataLoader] ", describe(*first), " and ", describe(field),
                  " cannot be split by context_size; "
                  "all fields but scalars need one first dimension");
    }
    if (const auto below = length - (length % parts);
        below != length && !part_padding_.contains(field.name)) {
      throw Error("[DataLoader] context_size ", parts, " does not divide the length of ",
                  describe(field),
                  ", which has no padding; give it a value in split_padding, or a length of ",
                  below > 0 ? concat(below, " or ") : "", below + parts);
    }
  }
  return length;
}

std::string BatchWriter::checksum_of(const Batch& batch) {
  Checksum checksum;
  const auto add = [&](const at::Tensor& tensor) {
    const auto dense = tensor.cpu().contiguous();
    checksum.add(concat(dense.sizes()));
    if (dense.numel() > 0)
      checksum.add({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
  };
  for (const auto& entry : batch.entries_) {
    add(entry.tensor);
    if (entry.lengths.defined()) add(entry.lengths);
  }
  add(batch.weights_);
  return checksum.add(detail::join(batch.documents_, " ")).digits();
}

void BatchWriter::keep_own_part(Batch& batch, const ProcessGroup& context) const {
  std::vector<Field> collated;
  for (const auto& entry : batch.entries_) {
    const auto& tensor = entry.tensor;
    if (tensor.dim() > 1)
      collated.push_back({entry.name, tensor.sizes().slice(1).vec(), tensor.scalar_type()});
  }
  const auto& split =
      batch.split_.emplace(SequenceSplit{context, length_to_split(collated, context.size())});
  for (auto& entry : batch.entries_) {
    if (entry.tensor.dim() < 2) continue;
    const auto padding = part_padding_.find(entry.name);
    entry.tensor =
        split.part_of(entry.tensor, padding == part_padding_.end() ? 0 : padding->second);
  }
}

}  // namespace tandem::detail
