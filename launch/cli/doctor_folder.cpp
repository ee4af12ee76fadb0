// Whether checkpoints can be saved in a folder: the steps of a save, in a hidden folder of its own.
#include <iomanip>
#include <optional>
#include <random>

#include "checkpoint/folder_lock.h"
#include "doctor_checks.h"
#include "io/file.h"
#include "host_name.h"
#include "io/output_file.h"
#include "world_state.h"

namespace tandem::cli {
namespace {

namespace fs = std::filesystem;
using detail::concat;

constexpr std::size_t kBytesPerRank = 4 << 20;

std::string content_of(int rank) { return std::string(kBytesPerRank, static_cast<char>(rank + 1)); }

/// A trainer makes the folders that are missing, and a check must leave none behind.
fs::path nearest_existing(fs::path folder) {
  std::error_code ignored;
  while (folder.has_relative_path() && !fs::exists(fs::symlink_status(folder, ignored)))
    folder = folder.parent_path();
  return folder.empty() ? "." : folder;
}

class Rehearsal {
 public:
  Rehearsal(World& world, const fs::path& folder) : world_(world), host_(world.state()->host()) {
    const auto name = concat(".tandem-doctor-", std::hex, std::random_device()());
    path_ = host_.broadcast("doctor", nearest_existing(folder) / name);
  }
  ~Rehearsal() {
    lock_.reset();
    std::error_code ignored;
    if (world_.rank() == 0) fs::remove_all(path_, ignored);
  }
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

  // Each returns the cause of a failure, or nothing.
  std::string lock() {
    return on_all([&] {
      if (world_.rank() != 0) return;
      detail::make_folder(path_);
      lock_.emplace(path_);
    });
  }
  std::string look() {
    const auto token = host_.broadcast("doctor", lock_ ? lock_->token() : "");
    return on_all([&] {
      try {
        detail::FolderLock::check_shared(path_, token);
      } catch (const Error&) {
        throw Error("its host ", detail::host_name(), " does not see what rank 0 writes there");
      }
    });
  }
  std::string write() {
    return on_all([&] {
      detail::write_file(file_of(world_.rank()) += ".new", content_of(world_.rank()));
      detail::rename_durably(file_of(world_.rank()) += ".new", file_of(world_.rank()));
    });
  }
  std::string read() {
    // Halfway round, which is on another host if there are several.
    const int other = (world_.rank() + (world_.size() / 2)) % world_.size();
    return on_all([&] {
      if (detail::InputFile(file_of(other)).head(kBytesPerRank + 1) != content_of(other))
        throw Error("it reads other bytes than rank ", other, " wrote");
    });
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path file_of(int rank) const { return path_ / concat("rank-", rank); }

  std::string on_all(const std::function<void()>& work) {
    return host_.first_failure("doctor", [&] {
      try {
        work();
      } catch (const std::exception& error) {
        throw Error("rank ", world_.rank(), ": ", error.what());
      }
    });
  }

  World& world_;
  detail::HostChannel& host_;
  fs::path path_;
  std::optional<detail::FolderLock> lock_;
};

}  // namespace

Findings check_folder(World& world, const fs::path& folder) {
  const auto name = concat("'", folder.string(), "'");
  const auto failure = [&](const char* what, const std::string& cause, const char* advice) {
    return Findings{{Finding::Verdict::kFailure, concat(name, what, cause), advice}};
  };
  constexpr const char* kUnwritable =
      "Pass --out a folder that your user may write on every host, with room and quota to spare";

  Rehearsal rehearsal(world, folder);
  if (const auto cause = rehearsal.lock(); !cause.empty())
    return failure(" is not writable; ", cause, kUnwritable);
  if (const auto cause = rehearsal.look(); !cause.empty()) {
    return failure(" is not shared; ", cause,
                   "Pass --out a folder on a file system that all hosts mount under the same path, "
                   "such as NFS or Lustre");
  }
  const auto start = detail::Clock::now();
  if (const auto cause = rehearsal.write(); !cause.empty())
    return failure(" is not writable; ", cause, kUnwritable);
  const detail::Seconds taken = detail::Clock::now() - start;
  if (const auto cause = rehearsal.read(); !cause.empty()) {
    return failure(" does not give back what was written; ", cause,
                   "Use another file system, or mount this one so that hosts see each other's "
                   "files at once (for NFS, lookupcache=positive)");
  }
  std::error_code ignored;
  const auto room = static_cast<double>(fs::space(rehearsal.path(), ignored).available);
  // One host cannot tell whether others would see it.
  const char* shared = world.local_size() < world.size() ? "shared and " : "";
  return {{.fact = concat(name, " is ", shared, "writable, at ", std::fixed, std::setprecision(0),
                          kBytesPerRank / 1e6 * world.size() / taken.count(), " MB/s, with ",
                          std::setprecision(1), room / 1e9, " GB free")}};
}

}  // namespace tandem::cli
