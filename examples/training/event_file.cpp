// A file is a series of checksummed records, each with one Event message of TensorBoard's
// event.proto. Five fields of it are too few to be worth a dependency on protobuf.
#include "training/event_file.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <optional>
#include <system_error>

#include "tandem/disk_call.h"
#include "tandem/error.h"
#include "training/text.h"

namespace training {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kExtension = ".tandem";
// A field's key is its number times 8, plus its type.
constexpr char kWallTime = 0x09, kStep = 0x10, kVersion = 0x1a, kSummary = 0x2a, kSessionLog = 0x3a;
constexpr char kValue = 0x0a, kTag = 0x0a, kSimpleValue = 0x15, kStatus = 0x08;
constexpr char kStarted = 1;
constexpr std::size_t kLongestEvent = 1 << 16;

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(char key, const std::string& content) {
  return key + varint(content.size()) + content;
}

/// CRC-32C, masked.
std::string checksum(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      auto& entry = table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) entry = (entry >> 1) ^ ((entry & 1) * 0x82f63b78);
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = kTable[(crc ^ byte) & 0xff] ^ (crc >> 8);
  return bytes_of<std::uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string record(const std::string& event) {
  const auto length = bytes_of<std::uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

/// Nothing at the end of the file, or where a crash has cut it short.
std::optional<std::string> next_event(std::istream& file) {
  std::string head(12, 0);
  if (!file.read(head.data(), std::ssize(head))) return std::nullopt;
  std::uint64_t length = 0;
  std::memcpy(&length, head.data(), sizeof(length));
  if (length > kLongestEvent) return std::nullopt;
  std::string rest(length + 4, 0);
  if (!file.read(rest.data(), std::ssize(rest))) return std::nullopt;
  auto event = rest.substr(0, length);
  if (record(event) != head + rest) return std::nullopt;
  return event;
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string event(std::int64_t step, const std::string& content) {
  return kWallTime + bytes_of(wall_time()) + kStep + varint(step) + content;
}

/// Of an event that holds a value.
std::optional<std::int64_t> step_of(std::string_view event) {
  std::uint64_t step = 0;
  std::size_t at = 2 + sizeof(double);
  for (int shift = 0; at + 1 < event.size() && shift < 64; shift += 7) {
    step |= static_cast<std::uint64_t>(event[at] & 0x7f) << shift;
    if ((event[at++] & 0x80) != 0) continue;
    if (event[at] == kSummary) return step;
    break;
  }
  return std::nullopt;
}

std::string records(std::int64_t step, const Metrics& metrics) {
  std::string all;
  for (const auto& [key, value] : metrics) {
    const auto number = std::visit([](auto each) { return static_cast<float>(each); }, value);
    const auto tagged = field(kTag, key) + kSimpleValue + bytes_of(number);
    all += record(event(step, field(kSummary, field(kValue, tagged))));
  }
  return all;
}

class Output {
 public:
  Output(fs::path path, const char* mode)
      : path_(std::move(path)), file_(std::fopen(path_.c_str(), mode)) {
    check(file_ != nullptr);
  }

  void put(const std::string& bytes) {
    check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
  }
  void flush() { check(std::fflush(file_.get()) == 0); }
  void sync() {
    flush();
    check(fsync(fileno(file_.get())) == 0);
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void check(bool done) const {
    if (!done) {
      throw tandem::Error("--out: cannot write '", path_.string(),
                          "': ", std::generic_category().message(errno));
    }
  }

  fs::path path_;
  std::unique_ptr<std::FILE, Close> file_;
};

/// Ours, oldest first.
std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  if (!fs::is_directory(folder)) return files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const auto name = entry.path().filename().string();
    if (name.starts_with(kPrefix) && name.ends_with(kExtension)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

void EventFile::set_aside(const std::string& suffix) const {
  const auto files = files_in(folder_);
  if (files.empty()) return;
  const fs::path aside = folder_.string() + suffix;
  fs::create_directory(aside);
  fs::copy_file(files.back(), aside / files.back().filename(),
                fs::copy_options::overwrite_existing);
}

void EventFile::rewind(std::int64_t step) const {
  rewrite([&](std::int64_t its_step, std::string_view) { return step > 0 && its_step <= step; },
          step, {});
}

void EventFile::add(std::int64_t step, const Metrics& metrics) const {
  const tandem::DiskCall call("write", folder_);
  Output file(path(), "a");
  file.put(records(step, metrics));
  file.flush();
}

void EventFile::amend(std::int64_t step, const Metrics& metrics) const {
  const auto keep = [&](std::int64_t its_step, std::string_view old) {
    old.remove_suffix(std::min(old.size(), 1 + sizeof(float)));
    return its_step != step || std::ranges::none_of(metrics, [&](const auto& metric) {
             return old.ends_with(field(kTag, metric.first));
           });
  };
  rewrite(keep, step, metrics);
}

void EventFile::sync() const {
  const tandem::DiskCall call("sync", folder_);
  Output(path(), "a").sync();
}

fs::path EventFile::path() const {
  if (const auto files = files_in(folder_); !files.empty()) return files.back();
  rewind(0);
  return files_in(folder_).back();
}

void EventFile::rewrite(const Filter& keep, std::int64_t step, const Metrics& metrics) const {
  const tandem::DiskCall call("write", folder_);
  std::error_code ignored;  // opening the draft reports it
  fs::create_directories(folder_, ignored);
  const auto draft = folder_ / "draft";
  Output file(draft, "w");
  const auto version = record(event(0, field(kVersion, "brain.Event:2")));
  file.put(version);
  // A TensorBoard that is running then forgets what it has read from the older file.
  file.put(record(event(0, field(kSessionLog, {kStatus, kStarted}))));

  const auto older = files_in(folder_);
  auto stamp = static_cast<long long>(wall_time());
  auto added = records(step, metrics);
  if (!older.empty()) {
    // It moves on only to a file whose name sorts later.
    const auto digits = older.back().filename().string().substr(kPrefix.size(), 10);
    stamp = std::max(stamp, std::strtoll(digits.c_str(), nullptr, 10) + 1);
    std::ifstream input(older.back(), std::ios::binary);
    if (!input) throw tandem::Error("--out: cannot read '", older.back().string(), "'");
    while (const auto old = next_event(input)) {
      const auto its_step = step_of(*old);
      if (!its_step || !keep(*its_step, *old)) continue;
      if (*its_step > step) file.put(std::exchange(added, {}));
      file.put(record(*old));
    }
  }
  file.put(added);
  file.sync();
  fs::rename(draft, folder_ / concat(kPrefix, stamp, kExtension));
  // It would be stuck for good on a file that was removed.
  for (const auto& each : older) {
    if (fs::file_size(each) > version.size()) fs::resize_file(each, version.size());
  }
}

}  // namespace training
