#include "checkpoint/parts.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "checkpoint/tensors.h"

namespace tandem::detail {

std::vector<WeightPart> parts_of(const WeightParts& parts, const std::string& name,
                                 at::IntArrayRef shape) {
  if (!parts) return {};
  auto all = parts(name, shape);
  std::int64_t count = 0;
  for (const auto& part : all) {
    if (std::ranges::any_of(part.shape, [](std::int64_t size) { return size < 0; }))
      throw Error("the part '", part.name, "' has shape ", at::IntArrayRef(part.shape));
    count += c10::multiply_integers(part.shape);
  }
  if (all.empty() || count == c10::multiply_integers(shape)) return all;
  throw Error("the parts of '", name, "' have ", count, " elements, but its shape is ", shape,
              "; have `parts` return all of it, or nothing");
}

StoredParts take_stored(StoredTensors& stored, const std::string& name, at::ScalarType dtype,
                        at::IntArrayRef shape, const std::vector<WeightPart>& parts,
                        const std::function<std::string(const std::string&)>& rename) {
  StoredParts taken;
  const auto take = [&](const std::string& key, at::IntArrayRef expected) {
    auto entry = stored.extract(key);
    if (!entry) return false;
    check_fits(entry.mapped(), entry.mapped().file->path(), dtype, expected);
    taken.push_back(std::move(entry.mapped()));
    return true;
  };
  const bool is_whole = take(name, shape);
  const WeightPart* missing = nullptr;
  for (const auto& part : parts) {
    if (!take(rename ? rename(part.name) : part.name, part.shape)) {
      if (missing == nullptr) missing = &part;
    } else if (is_whole) {
      throw Error("'", taken.back().name, "' in '", taken.back().file->path().string(),
                  "' is a part of '", taken.front().name,
                  "', which is stored whole too; keep one of the two");
    }
  }
  if (is_whole || taken.empty() || missing == nullptr) return taken;
  throw Error("'", missing->name, "' is missing: the files in '",
              taken.front().file->path().parent_path().string(), "' hold only ", taken.size(),
              " of the ", parts.size(), " parts of '", name, "'");
}

at::Tensor StoredPiece::read() const {
  auto values = at::empty({count}, dtype_of(*part));
  part->read(begin, count, values.data_ptr());
  return values;
}

std::vector<StoredPiece> pieces_of(const StoredParts& parts, std::int64_t begin,
                                   std::int64_t count) {
  std::vector<StoredPiece> pieces;
  std::int64_t start = 0;
  for (const auto& part : parts) {
    const auto end = std::min(start + part.count(), begin + count);
    for (auto place = std::max(start, begin); place < end; place += kStagedElements)
      pieces.push_back({&part, place - start, std::min(kStagedElements, end - place), place});
    start += part.count();
  }
  return pieces;
}

}  // namespace tandem::detail
