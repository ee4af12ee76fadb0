#include "vision/catalog.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "io/checksum.h"

namespace tandem::vision::detail {
namespace {

using tandem::detail::combine;
using tandem::detail::hash_bytes;

std::pair<const ImageArray&, std::int64_t> locate(const Catalog& catalog, std::int64_t index) {
  auto array = catalog.arrays.begin();
  for (; index >= array->count; ++array) index -= array->count;
  return {*array, index};
}

const char* array_bytes(const Catalog& catalog, std::int64_t index, std::vector<char>& buffer) {
  const auto [array, place] = locate(catalog, index);
  const auto offset = array.offset + (place * array.stride);
  if (!array.file) return array.bytes.data() + offset;
  array.file->read(offset, room_in(buffer, catalog.layout.bytes()), catalog.layout.bytes());
  return buffer.data();
}

}  // namespace

void Names::add(std::string_view name) {
  letters_ += name;
  ends_.push_back(letters_.size());
}

std::string_view Names::operator[](std::int64_t index) const {
  const auto begin = index == 0 ? 0 : ends_[index - 1];
  return std::string_view(letters_).substr(begin, ends_[index] - begin);
}

std::int64_t Catalog::size() const {
  std::int64_t count = files.size();
  for (const auto& array : arrays) count += array.count;
  return count;
}

std::string Catalog::origin(std::int64_t index) const {
  return arrays.empty() ? folder / files[index] : locate(*this, index).first.path;
}

std::unique_ptr<Image> Catalog::open(std::int64_t index, std::vector<char>& buffer) const {
  if (arrays.empty()) return open_image_file(folder / files[index], buffer);
  return std::make_unique<PlanarImage>(array_bytes(*this, index, buffer), layout);
}

std::uint64_t Catalog::fingerprint() const {
  std::uint64_t hash = size();
  for (std::int64_t i = 0; i < files.size(); ++i) hash = combine(hash, hash_bytes(files[i]));
  for (const auto label : labels) hash = combine(hash, label);
  for (const auto& annotation : annotations) {
    hash = combine(hash, annotation.boxes.size());
    for (const auto& box : annotation.boxes) hash = combine(hash, box.label);
  }
  const std::int64_t probes = arrays.empty() ? 0 : std::min<std::int64_t>(size(), 64);
  std::vector<char> buffer;
  for (std::int64_t i = 0; i < probes; ++i) {
    const char* bytes = array_bytes(*this, i * size() / probes, buffer);
    hash = combine(hash, hash_bytes({bytes, bytes + layout.bytes()}));
  }
  return hash;
}

std::vector<std::uint64_t> Catalog::file_ids() const {
  std::vector<std::uint64_t> ids;
  ids.reserve(arrays.size() + files.size());
  for (const auto& array : arrays) ids.push_back(hash_bytes(real_path(array.path).native()));
  std::string_view parent;
  std::uint64_t parent_id = 0;
  for (std::int64_t i = 0; i < files.size(); ++i) {
    const auto name = files[i].rfind('/') + 1;
    if (i == 0 || files[i].substr(0, name) != parent) {
      parent = files[i].substr(0, name);
      parent_id = hash_bytes(real_path(folder / parent).native());
    }
    ids.push_back(combine(parent_id, hash_bytes(files[i].substr(name))));
  }
  return ids;
}

std::filesystem::path real_path(const std::filesystem::path& path) {
  std::error_code error;
  auto real = std::filesystem::canonical(path, error);
  return error ? path : real;
}

std::unique_ptr<Image> open_image_file(const std::filesystem::path& path,
                                       std::vector<char>& buffer) {
  const tandem::detail::InputFile file(path);
  const auto name = [&] { return path.string(); };
  if (file.size() > kMostImageBytes) {
    throw Error("cannot read '", name(), "': it has ", file.size(),
                " bytes; the limit for an image is ", kMostImageBytes);
  }
  file.read(0, room_in(buffer, file.size()), file.size());
  return with_file_name(name,
                        [&] { return open_image({buffer.data(), buffer.data() + file.size()}); });
}

}  // namespace tandem::vision::detail
