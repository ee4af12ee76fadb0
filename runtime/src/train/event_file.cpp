// A file is a series of checksummed records, each with one Event message of TensorBoard's
// event.proto. Its few fields take no more lines to encode here than with a protobuf library.
#include "train/event_file.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <fstream>
#include <optional>
#include <variant>
#include <vector>

#include "io/bytes.h"
#include "io/checksum.h"
#include "io/output_file.h"
#include "io/text.h"
#include "tandem/disk_call.h"

namespace tandem::detail {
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
constexpr std::size_t kBytesPerWrite = 1 << 20;

template <typename Number>
std::string raw_bytes(Number number) {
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

std::string masked_crc(std::string_view bytes) {
  return raw_bytes<std::uint32_t>(std::rotr(crc32c(bytes), 15) + 0xa282ead8);
}

std::string record(const std::string& event) {
  const auto length = raw_bytes<std::uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

/// Nothing at the end of the file, or where a crash has cut it short.
std::optional<std::string> next_event(std::istream& file) {
  std::string head(12, 0);
  if (!file.read(head.data(), std::ssize(head))) return std::nullopt;
  const auto length = little_endian(std::string_view(head).substr(0, 8));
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

std::string make_event(std::int64_t step, const std::string& content) {
  return kWallTime + raw_bytes(wall_time()) + kStep + varint(step) + content;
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

std::string records(std::int64_t step, const train::Metrics& metrics) {
  std::string all;
  for (const auto& [key, value] : metrics) {
    const auto number = std::visit([](auto each) { return static_cast<float>(each); }, value);
    const auto tagged = field(kTag, key) + kSimpleValue + raw_bytes(number);
    all += record(make_event(step, field(kSummary, field(kValue, tagged))));
  }
  return all;
}

/// Ours, oldest first.
std::vector<fs::path> event_files(const fs::path& folder) {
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
  const auto files = event_files(folder_);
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

void EventFile::add(std::int64_t step, const train::Metrics& metrics) const {
  const DiskCall call("write", folder_);
  append_file(path(), records(step, metrics));
}

void EventFile::amend(std::int64_t step, const train::Metrics& metrics) const {
  const auto keep = [&](std::int64_t its_step, std::string_view old) {
    old.remove_suffix(std::min(old.size(), 1 + sizeof(float)));
    return its_step != step || std::ranges::none_of(metrics, [&](const auto& metric) {
             return old.ends_with(field(kTag, metric.first));
           });
  };
  rewrite(keep, step, metrics);
}

void EventFile::sync() const {
  const DiskCall call("sync", folder_);
  sync_file(path());
}

fs::path EventFile::path() const {
  if (const auto files = event_files(folder_); !files.empty()) return files.back();
  rewind(0);
  return event_files(folder_).back();
}

void EventFile::rewrite(const Filter& keep, std::int64_t step,
                        const train::Metrics& metrics) const {
  const DiskCall call("write", folder_);
  make_folder(folder_);
  const auto draft = folder_ / "draft";
  OutputFile file(draft);
  const auto version = record(make_event(0, field(kVersion, "brain.Event:2")));
  // A TensorBoard that is running then forgets what it has read from the older file.
  auto unwritten = version + record(make_event(0, field(kSessionLog, {kStatus, kStarted})));

  const auto older = event_files(folder_);
  auto stamp = static_cast<long long>(wall_time());
  auto added = records(step, metrics);
  if (!older.empty()) {
    // TensorBoard moves on only to a file whose name sorts later.
    const auto digits = older.back().filename().string().substr(kPrefix.size(), 10);
    stamp = std::max(stamp, to_number<long long>(digits).value_or(0) + 1);
    std::ifstream input(older.back(), std::ios::binary);
    if (!input) throw Error("--out: cannot read '", older.back().string(), "'");
    while (const auto old = next_event(input)) {
      const auto its_step = step_of(*old);
      if (!its_step || !keep(*its_step, *old)) continue;
      if (*its_step > step) unwritten += std::exchange(added, {});
      unwritten += record(*old);
      if (unwritten.size() >= kBytesPerWrite) file.append(std::exchange(unwritten, {}));
    }
  }
  file.append(unwritten + added);
  file.finish();
  rename_durably(draft, folder_ / concat(kPrefix, stamp, kExtension));
  // TensorBoard would be stuck for good on a file that was removed, so these are emptied.
  for (const auto& each : older) {
    if (fs::file_size(each) > version.size()) fs::resize_file(each, version.size());
  }
}

}  // namespace tandem::detail
