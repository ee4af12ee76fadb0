#include "data/token_files.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "file.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

// Read as 16-bit values, every second one would be the upper half of a token, which is tiny.
bool looks_like_32_bit_tokens(std::string_view head) {
  bool any_large = false;
  for (std::size_t i = 0; i + 4 <= head.size(); i += 4) {
    if (static_cast<std::uint8_t>(head[i + 2]) > 3 || head[i + 3] != 0) return false;
    any_large = any_large || static_cast<std::uint8_t>(head[i]) > 3 || head[i + 1] != 0;
  }
  return any_large && head.size() >= 256;
}

// Formats that would pass for raw tokens or text, and train on nonsense.
void refuse_other_formats(const fs::path& path, std::string_view head) {
  constexpr std::pair<std::string_view, const char*> kMagics[] = {
      {"\x88\xd8\x34\x01"sv, "an llm.c token file"},
      {"\xa1\xd9\x34\x01"sv, "an llm.c token file"},
      {"\x93NUMPY"sv, "a NumPy file"},
      {"\x1f\x8b\x08"sv, "compressed with gzip"},
      {"\x28\xb5\x2f\xfd"sv, "compressed with zstd"},
      {"PK\x03\x04"sv, "a zip archive"},
      {"\xfd"
       "7zXZ"sv,
       "compressed with xz"},
      {"BZh91AY&SY"sv, "compressed with bzip2"},
      {"\x04\x22\x4d\x18"sv, "compressed with lz4"},
      {"PAR1\x15"sv, "a Parquet file"},
      {"MMIDIDX"sv, "a Megatron index"}};
  const char* kind = looks_like_32_bit_tokens(head) ? "a file of 32-bit or 64-bit tokens" : nullptr;
  for (const auto& [magic, name] : kMagics) {
    if (head.starts_with(magic)) kind = name;
  }
  if (path.extension() == ".bin") {
    if (fs::exists(fs::path(path).replace_extension(".idx"))) kind = "Megatron data";
  } else if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff")) {
    kind = "UTF-16 text";
  }
  if (kind == nullptr) return;
  throw Error("[TokenDataset] '", path.string(), "' is ", kind,
              "; use UTF-8 text, or raw 16-bit tokens with no header");
}

bool holds_text(const InputFile& file) {
  const auto head = file.head(1 << 14);
  refuse_other_formats(file.path(), head);
  return file.path().extension() != ".bin" && head.find('\0') == std::string::npos;
}

}  // namespace

TokenFiles::TokenFiles(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    add_folder(path);
  } else {
    const InputFile file(path);
    width_ = holds_text(file) ? 1 : 2;
    if (file.size() % width_ != 0) {
      throw Error("[TokenDataset] '", path.string(), "' is not text, and has an odd size of ",
                  file.size(), " bytes: it is cut off, or does not hold 16-bit tokens");
    }
    add(path, file.size());
  }
  if (size_ == 0) throw Error("[TokenDataset] '", path.string(), "' is empty");
}

void TokenFiles::add_folder(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (auto entry = fs::recursive_directory_iterator(
           folder, fs::directory_options::follow_directory_symlink);
       entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      paths.push_back(entry->path());
    }
  }
  std::ranges::sort(paths);
  for (const auto& path : paths) {
    const InputFile file(path);
    if (!holds_text(file)) {
      throw Error("[TokenDataset] '", path.string(),
                  "' is not text. A folder must hold text alone; "
                  "for raw tokens, name the file itself");
    }
    add(path, file.size());
  }
}

void TokenFiles::add(const fs::path& path, std::int64_t bytes) {
  if (bytes > 0) files_.push_back({path, size_, bytes / width_});
  size_ += bytes / width_;
}

void TokenFiles::read(std::int64_t start, std::span<std::int64_t> tokens,
                      std::int64_t vocab_size) const {
  std::vector<std::uint8_t> bytes;
  for (auto file = std::ranges::upper_bound(files_, start, {}, &File::start) - 1; !tokens.empty();
       ++file) {
    const std::int64_t first = start - file->start;
    const std::int64_t count = std::min(file->count - first, std::ssize(tokens));
    bytes.resize(count * width_);
    InputFile(file->path).read(first * width_, bytes.data(), count * width_);
    for (std::int64_t i = 0; i < count; ++i) {
      tokens[i] = width_ == 1 ? bytes[i] : bytes[2 * i] | (bytes[(2 * i) + 1] << 8);
      if (tokens[i] < vocab_size) continue;
      throw Error("'", file->path.string(), "' has token ", tokens[i], " at byte ",
                  (first + i) * width_, ", outside the vocabulary of ", vocab_size);
    }
    tokens = tokens.subspan(count);
    start += count;
  }
}

}  // namespace tandem::detail
