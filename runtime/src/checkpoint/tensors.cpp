#include "checkpoint/tensors.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::pair<std::string_view, at::ScalarType> kTypes[] = {
    {"F64", at::kDouble},         {"F32", at::kFloat},        {"F16", at::kHalf},
    {"BF16", at::kBFloat16},      {"I64", at::kLong},         {"I32", at::kInt},
    {"I16", at::kShort},          {"I8", at::kChar},          {"U64", at::kUInt64},
    {"U32", at::kUInt32},         {"U16", at::kUInt16},       {"U8", at::kByte},
    {"BOOL", at::kBool},          {"C64", at::kComplexFloat}, {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2}};

// Eight-bit floats come with scales of their own, so a plain conversion would be wrong.
bool converts(at::ScalarType type) {
  return c10::isFloatingType(type) && c10::elementSize(type) > 1;
}

}  // namespace

TensorSpec spec_of(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape) {
  for (const auto& [spelling, type] : kTypes) {
    if (type == dtype) return {name, std::string(spelling), shape.vec()};
  }
  throw Error("'", name, "' is ", dtype, ", which safetensors cannot hold");
}

at::ScalarType dtype_of(const TensorSpec& spec) {
  for (const auto& [spelling, type] : kTypes) {
    if (spelling == spec.dtype) return type;
  }
  throw Error("'", spec.name, "' has the unsupported dtype '", spec.dtype, "'");
}

void check_fits(const TensorSpec& stored, const std::string& source, at::ScalarType dtype,
                at::IntArrayRef shape) {
  const auto where = concat("'", stored.name, "' in '", source, "'");
  if (shape != stored.shape) {
    throw ShapeError(where, " has shape ", at::IntArrayRef(stored.shape), ", but the model's is ",
                     shape);
  }
  const auto type = dtype_of(stored);
  const bool both_whole = c10::isIntegralType(type, true) && c10::isIntegralType(dtype, true);
  if (type != dtype && !both_whole && !(converts(type) && converts(dtype)))
    throw Error(where, " is ", stored.dtype, ", which cannot be loaded into ", dtype);
}

void fill(const at::Tensor& to, const TensorSpec& stored, std::int64_t begin,
          const ReadElements& read) {
  const auto target = to.detach();
  const auto flat = target.contiguous().view({-1});
  const auto staging = at::empty({std::min(kStagedElements, flat.numel())}, dtype_of(stored));
  for (std::int64_t done = 0; done < flat.numel(); done += kStagedElements) {
    const auto piece = flat.slice(0, done, done + kStagedElements);
    read(begin + done, piece.numel(), staging.data_ptr());
    piece.copy_(staging.narrow(0, 0, piece.numel()));
  }
  if (!target.is_contiguous()) target.copy_(flat.view(target.sizes()));
}

void fill(const at::Tensor& to, const StoredTensor& stored, std::int64_t begin) {
  fill(to, stored, begin, std::bind_front(&StoredTensor::read, &stored));
}

}  // namespace tandem::detail
