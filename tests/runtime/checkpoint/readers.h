#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "checkpoint/manifest.h"
#include "io/checksum.h"

// What the fuzzer and the seeded test feed. Each function returns whether its input was accepted,
// and throws std::logic_error if something was accepted that a reader could not then rely on.
namespace tandem::test {

/// `rest` is all after the line with the checksum, which is made to match.
inline bool read_manifest(std::string_view rest) {
  detail::Manifest manifest;
  try {
    manifest = detail::Manifest::parse(R"({"checksum": ")" + detail::Checksum().add(rest).digits() +
                                       "\",\n" + std::string(rest));
    manifest.check_complete();
  } catch (const std::exception&) {
    return false;
  }
  const auto text = manifest.text();
  if (detail::Manifest::parse(text).text() != text) throw std::logic_error("it does not come back");
  for (const auto& [name, tensor] : manifest.tensors) {
    std::int64_t count = 0;
    for (const auto& range : tensor.ranges) count += range.end - range.begin;
    if (!tensor.per_rank && count != tensor.count())
      throw std::logic_error("the ranges do not add up");
  }
  return true;
}

inline bool read_safetensors(const std::filesystem::path& path) {
  detail::StoredTensors tensors;
  try {
    tensors = detail::open_safetensors(path);
  } catch (const Error&) {
    return false;
  }
  for (const auto& [name, tensor] : tensors) {
    if (tensor.offset + tensor.bytes() > tensor.file->size())
      throw std::logic_error("it ends outside the file");
    std::string bytes(tensor.bytes(), '\0');
    tensor.read(0, tensor.count(), bytes.data());
  }
  return true;
}

}  // namespace tandem::test
