#include "data/storage/storage.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <span>
#include <string_view>
#include <utility>

#include "data/checks.h"
#include "data/source_error.h"
#include "data/storage/address.h"
#include "data/storage/local.h"
#include "data/storage/role.h"
#include "io/output_folder.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

void add_file(std::vector<Found>& found, Found file) {
  if (found.size() >= kMostShards) {
    throw Error("'", without_secrets(file.address), "' is past the limit of ", kMostShards,
                " files in a data set; join them into larger ones");
  }
  found.push_back(std::move(file));
}

// By path and not by text, so that a folder has the same order on a disk and on a server.
void sort_from(std::vector<Found>& found, std::size_t first) {
  const auto rank = [](char c) { return c == '/' ? -1 : static_cast<unsigned char>(c); };
  std::ranges::sort(std::span(found).subspan(first), [&](const Found& a, const Found& b) {
    return std::ranges::lexicographical_compare(a.address, b.address, {}, rank, rank);
  });
}

void add_folder(const fs::path& folder, std::vector<Found>& found) try {
  for (auto entry = fs::recursive_directory_iterator(
           folder, fs::directory_options::follow_directory_symlink);
       entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.') ||
        (entry->is_directory() && is_output_folder(entry->path()))) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      add_file(found, {.address = entry->path(), .in_folder = true});
    }
  }
} catch (const fs::filesystem_error& error) {
  throw Error("cannot list '", folder.string(), "': ", error.what());
}

// The length of the folder that all of `addresses` are in.
std::size_t shared_folder(const std::vector<std::string>& addresses) {
  std::string_view shared = addresses.front();
  for (const auto& address : addresses)
    shared = shared.substr(0, std::ranges::mismatch(shared, address).in1 - shared.begin());
  return shared.substr(0, shared.find_first_of("*?[")).rfind('/') + 1;
}

// Where in `file`'s address the last folder or file starts that `part` of a pattern spells out.
std::size_t last_spelled_out(std::string_view part, const Found& file) {
  if (file.by_wildcard) part = part.substr(0, part.rfind('/', part.find_first_of("*?[")) + 1);
  return part.substr(0, part.find_last_not_of('/') + 1).rfind('/') + 1;
}

}  // namespace

Storage::Storage(StorageOptions options) : options_(std::move(options)) {
  check_range("cache_bytes", options_.cache_bytes, 1, std::int64_t{1} << 60);
  check_range("connections", options_.connections, 1, 64);
  check_range("retries", options_.retries, 0, 1000);
  check_range("timeout", options_.timeout.count(), 1, 86'400);
}

Storage::~Storage() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    if (remote_) remote_->cancel();
  }
  has_work_.notify_all();
  for (auto& reader : readers_) reader.join();
}

std::vector<Found> Storage::find(const std::string& pattern) {
  std::error_code ignored;
  const bool is_plain = scheme_of(pattern).empty() && fs::exists(pattern, ignored);
  const auto addresses = is_plain ? std::vector{pattern} : expand_braces(pattern);
  std::vector<Found> found;
  std::vector<std::size_t> own_starts;
  for (const auto& address : addresses) {
    if (address.starts_with("pipe:"))
      throw Error("Tandem runs no 'pipe:' commands; name the data by an s3, https or http URL");
    const auto first = found.size();
    if (scheme_of(address).empty()) {
      find_local(address, found);
    } else {
      find_remote(address, found);
    }
    sort_from(found, first);
    const auto varying = address.rfind('/', address.find_first_of("*?[")) + 1;
    const bool names_role = is_held_out(role_in(address.substr(varying)));
    for (auto& file : std::span(found).subspan(first)) {
      own_starts.push_back(last_spelled_out(address, file));
      file.is_named = file.by_wildcard ? names_role : !file.in_folder;
      // "a/val::b/val" asks for both folders as they are named.
      const auto own = std::string_view(file.address).substr(own_starts.back());
      if (addresses.size() > 1 && is_held_out(role_in(own)) &&
          !is_held_out(role_in(own.substr(own.find('/') + 1)))) {
        file.is_named = true;
      }
    }
  }
  const bool is_folder = addresses.size() == 1 && !found.empty() && found.front().in_folder &&
                         !found.front().by_wildcard;
  const auto start = is_folder ? addresses.front().size() : shared_folder(addresses);
  for (std::size_t i = 0; i < found.size(); ++i) {
    auto& file = found[i];
    // The way to a folder does not hold its training files out, as in "/home/dev/a::/data/b".
    const auto own = std::string_view(file.address).substr(own_starts[i]);
    const auto from = role_in(own) == Role::kTraining ? std::max(start, own_starts[i]) : start;
    file.name = file.address.substr(std::min(from, file.address.size()));
    if (scheme_of(file.address).starts_with("http"))
      file.name.resize(std::min(file.name.size(), file.name.find('?')));
  }
  return found;
}

void Storage::find_local(const std::string& path, std::vector<Found>& found) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    add_folder(path, found);
  } else if (fs::exists(path, ignored) || path.find_first_of("*?[") == std::string::npos) {
    add_file(found, {.address = path});
  } else {
    glob_t matches = {};
    const std::unique_ptr<glob_t, void (*)(glob_t*)> closer(&matches, globfree);
    if (glob(path.c_str(), GLOB_NOESCAPE, nullptr, &matches) != 0)
      throw Error("no file matches '", path, "'");
    const auto first = found.size();
    for (const char* match : std::span(matches.gl_pathv, matches.gl_pathc))
      find_local(match, found);
    for (auto& file : std::span(found).subspan(first)) file.by_wildcard = true;
  }
}

void Storage::find_remote(const std::string& url, std::vector<Found>& found) {
  auto& server = remote(url);
  const auto wildcard = url.find_first_of("*?[");
  const bool has_suffix = !url.ends_with('/') && fs::path(url).has_extension() &&
                          url.find('/', url.find("://") + 3) != std::string::npos;
  const auto first = found.size();
  if (scheme_of(url) != "s3") {
    if (url.ends_with('/') || url.find('*') < url.find('?')) {
      throw Error("HTTP cannot list '", without_secrets(url),
                  "'; name the shards with braces, as in train-{000..146}.tar");
    }
  } else if (wildcard != std::string::npos) {
    for (auto& each : server.list(url.substr(0, wildcard))) {
      if (fnmatch(url.c_str(), each.c_str(), FNM_PATHNAME | FNM_PERIOD | FNM_NOESCAPE) == 0)
        add_file(found, {.address = std::move(each), .by_wildcard = true});
    }
    if (found.size() == first) throw Error("no object matches '", without_secrets(url), "'");
  } else if (!has_suffix || (found.empty() && !server.open(url, true))) {
    const auto folder = url.ends_with('/') ? url : url + '/';
    for (auto& each : server.list(folder)) {
      if (each.find("/.", folder.size() - 1) == std::string::npos)
        add_file(found, {.address = std::move(each), .in_folder = true});
    }
    if (url.ends_with('/')) return;
  }
  if (found.size() == first) add_file(found, {.address = url});
}

Remote& Storage::remote(const std::string& url) {
  if (const auto scheme = scheme_of(url); scheme != "http" && scheme != "https" && scheme != "s3")
    throw Error("cannot read '", without_secrets(url),
                "'; use a path, or an s3, https or http URL");
  const std::scoped_lock lock(mutex_);
  if (!remote_) remote_ = make_remote(options_);
  return *remote_;
}

std::shared_ptr<const Blob> Storage::open(const std::string& address) {
  if (scheme_of(address).empty()) return open_local(address);
  if (auto blob = remote(address).open(address, false)) return blob;
  throw SourceError("cannot read '", without_secrets(address), "': the server has no such object");
}

std::shared_ptr<const Blob> Storage::open_if_there(const std::string& address) {
  std::error_code ignored;
  if (!scheme_of(address).empty()) return remote(address).open(address, true);
  return fs::is_regular_file(address, ignored) ? open_local(address) : nullptr;
}

const Cache& Storage::cache() {
  const std::scoped_lock lock(mutex_);
  return cache_ ? *cache_ : cache_.emplace(options_);
}

// The window in use, the one that is read ahead, and the one that another rank is still in. With
// less, pieces would be fetched over and over.
void Storage::check_room(std::int64_t total, std::int64_t window, std::int64_t largest_piece) {
  const auto needed = Cache::capacity_for(std::min(total, 3 * (window + largest_piece)));
  if (cache().capacity() >= needed) return;
  throw Error("cache_bytes is ", cache().capacity(), ", but three shuffle windows need ", needed,
              "; raise it, or lower shuffle_window");
}

void Storage::read_ahead(const std::vector<Extent>& extents) {
  std::deque<Extent> missing;
  for (const auto& extent : extents) {
    if (!cache().touch(extent)) missing.push_back(extent);
  }
  const std::scoped_lock lock(mutex_);
  wanted_ = std::move(missing);
  while (readers_.size() < std::min<std::size_t>(wanted_.size(), options_.connections))
    readers_.emplace_back([this] { work(); });
  has_work_.notify_all();
}

void Storage::work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [this] { return stopping_ || !wanted_.empty(); });
    if (stopping_) return;
    const auto extent = std::move(wanted_.front());
    wanted_.pop_front();
    lock.unlock();
    try {
      cache().prefetch(extent);
    } catch (const std::exception& error) {
      // Whoever needs the extent tries again, and reports the error if it lasts.
      log::debug(concat("reading ahead failed: ", error.what()));
    }
  }
}

}  // namespace tandem::detail
