#include "io/safetensors.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "io/json.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kLargestHeader = 100'000'000;
constexpr std::int64_t kMostValues = 1'000'000;
// Some versions of transformers need the format.
constexpr std::string_view kOurStart = R"({"__metadata__":{"format":"pt","producer":"tandem"})";

StoredTensors read_header(const std::shared_ptr<const InputFile>& file) {
  std::int64_t length = -1;
  if (file->size() >= 8) file->read(0, &length, 8);
  if (length < 2 || length > std::min(kLargestHeader, file->size() - 8)) {
    throw Error(file->head(64).starts_with("version https://git-lfs")
                    ? "it is a Git LFS pointer; run git lfs pull"
                    : "it does not start with the length of a header");
  }
  std::string text(length, '\0');
  file->read(8, text.data(), length);
  const Json header = parse_object(text, kMostValues);

  const std::int64_t data_size = file->size() - 8 - length;
  StoredTensors tensors;
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto begin = count_of(entry.at("data_offsets").at(0));
    const auto end = count_of(entry.at("data_offsets").at(1));
    if (std::max(begin, end) > data_size)
      throw Error("it is cut off before the end of '", name, "'");
    StoredTensor tensor{
        {name, entry.at("dtype"), shape_of(entry.at("shape"))}, file, 8 + length + begin};
    if (end - begin != tensor.bytes())
      throw Error("the bytes of '", name, "' do not fit its shape");
    ranges.emplace_back(begin, end);
    tensors.emplace(name, std::move(tensor));
  }
  std::ranges::sort(ranges);
  ranges.emplace_back(data_size, data_size);
  std::int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered) throw Error("its tensors overlap or leave a gap at data byte ", covered);
    covered = end;
  }
  return tensors;
}

StoredTensors read_tensors(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    return read_header(file);
  } catch (const std::exception& error) {
    throw Error("'", path.string(), "' is not a valid safetensors file: ", error.what());
  }
}

std::set<fs::path> listed_files(const fs::path& index) {
  const InputFile file(index);
  try {
    if (file.size() > kLargestHeader) throw Error("it is over ", kLargestHeader, " bytes long");
    std::set<fs::path> files;
    const Json listing = parse_object(file.head(kLargestHeader), kMostValues);
    for (const auto& entry : listing.at("weight_map")) {
      const fs::path name = entry.get<std::string>();
      if (name != name.filename() || name == "..") throw Error(entry, " is outside its folder");
      files.insert(index.parent_path() / name);
    }
    return files;
  } catch (const std::exception& error) {
    throw Error("'", index.string(), "' is not a valid index: ", error.what());
  }
}

}  // namespace

int TensorSpec::width() const {
  static const std::map<std::string_view, int> kWidths = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto found = kWidths.find(dtype);
  if (found == kWidths.end()) throw Error("'", name, "' has the unsupported dtype '", dtype, "'");
  return found->second;
}

std::int64_t TensorSpec::bytes() const {
  std::int64_t total = width();
  for (const auto size : shape) {
    if (__builtin_mul_overflow(total, size, &total))
      throw Error("the shape of '", name, "' overflows");
  }
  return total;
}

void StoredTensor::read(std::int64_t begin, std::int64_t elements, void* to) const {
  file->read(offset + (begin * width()), to, elements * width());
}

std::string safetensors_header(std::span<const TensorSpec> tensors) {
  std::string text(kOurStart);
  std::int64_t offset = 0;
  for (const auto& tensor : tensors) {
    const Json entry = {{"dtype", tensor.dtype},
                        {"shape", tensor.shape},
                        {"data_offsets", {offset, offset + tensor.bytes()}}};
    text += concat(",", Json(tensor.name), ":", entry);
    offset += tensor.bytes();
  }
  text += '}';
  text.resize((text.size() + 7) / 8 * 8, ' ');
  parse_object(text, kMostValues);  // what could not be read again is not written
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

bool has_our_header(const fs::path& path) {
  return InputFile(path).head(8 + kOurStart.size()).ends_with(kOurStart);
}

StoredTensors open_safetensors(const fs::path& path) {
  if (!fs::is_directory(path)) return read_tensors(path);
  const auto single = path / kSingleFile;
  const auto index = path / kIndexFile;
  if (fs::exists(single) || !fs::exists(index)) return read_tensors(single);
  StoredTensors all;
  for (const auto& file : listed_files(index)) {
    auto tensors = read_tensors(file);
    all.merge(tensors);
    if (!tensors.empty()) {
      throw Error("'", tensors.begin()->first, "' is in '", file.string(),
                  "' and in another file too");
    }
  }
  return all;
}

}  // namespace tandem::detail
