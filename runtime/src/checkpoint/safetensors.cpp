#include "checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::int64_t kLargestHeader = 100'000'000;
constexpr int kDeepestJson = 8;

// Refuses duplicate names, and nesting that no header has.
Json parse(const std::string& text) {
  std::set<std::string> names;
  return Json::parse(text, [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kDeepestJson) throw Error("its JSON is nested too deeply");
    if (depth == 1 && event == Json::parse_event_t::key &&
        !names.insert(value.get<std::string>()).second) {
      throw Error("it has ", value, " twice");
    }
    return true;
  });
}

std::int64_t count_of(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::int64_t>() < 0)
    throw Error(value.dump(), " is no size or offset");
  return value.get<std::int64_t>();
}

std::int64_t bytes_of(const std::string& name, const StoredTensor& tensor) {
  static const std::map<std::string_view, int> kWidths = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto width = kWidths.find(tensor.dtype);
  if (width == kWidths.end())
    throw Error("'", name, "' has the unsupported dtype '", tensor.dtype, "'");
  std::int64_t bytes = width->second;
  for (const auto size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes))
      throw Error("the shape of '", name, "' overflows");
  }
  return bytes;
}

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
  const Json header = parse(text);
  if (!header.is_object()) throw Error("its header is no JSON object");

  const std::int64_t data_size = file->size() - 8 - length;
  StoredTensors tensors;
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto begin = count_of(entry.at("data_offsets").at(0));
    const auto end = count_of(entry.at("data_offsets").at(1));
    if (std::max(begin, end) > data_size)
      throw Error("it is cut off before the end of '", name, "'");
    StoredTensor tensor{.file = file, .dtype = entry.at("dtype"), .offset = 8 + length + begin};
    for (const auto& size : entry.at("shape").get_ref<const Json::array_t&>())
      tensor.shape.push_back(count_of(size));
    if (end - begin != bytes_of(name, tensor))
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

StoredTensors read_file(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    return read_header(file);
  } catch (const std::exception& error) {
    throw Error("'", path.string(), "' is no valid safetensors file: ", error.what());
  }
}

std::set<fs::path> listed_files(const fs::path& index) {
  const auto text = InputFile(index).head(kLargestHeader);
  try {
    std::set<fs::path> files;
    const Json listing = parse(text);
    for (const auto& entry : listing.at("weight_map")) {
      const fs::path name = entry.get<std::string>();
      if (name != name.filename() || name == "..") throw Error(entry, " is outside its folder");
      files.insert(index.parent_path() / name);
    }
    return files;
  } catch (const std::exception& error) {
    throw Error("'", index.string(), "' is no valid index: ", error.what());
  }
}

}  // namespace

StoredTensors open_safetensors(const fs::path& path) {
  if (!fs::is_directory(path)) return read_file(path);
  const auto single = path / "model.safetensors";
  const auto index = path / "model.safetensors.index.json";
  if (fs::exists(single) || !fs::exists(index)) return read_file(single);
  StoredTensors all;
  for (const auto& file : listed_files(index)) {
    auto tensors = read_file(file);
    all.merge(tensors);
    if (!tensors.empty()) {
      throw Error("'", tensors.begin()->first, "' is in '", file.string(),
                  "' and in another file too");
    }
  }
  return all;
}

}  // namespace tandem::detail
