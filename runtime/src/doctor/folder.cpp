// Whether checkpoints can be saved in a folder: the steps of a save, in a hidden folder of its own.
#include <functional>
#include <optional>
#include <random>

#include "checkpoint/folder_lock.h"
#include "doctor/checks.h"
#include "host_name.h"
#include "io/file.h"
#include "io/output_file.h"
#include "io/text.h"
#include "world_state.h"

namespace tandem::detail::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kBytesPerRank = 4 << 20;

std::string content_of(int rank) { return std::string(kBytesPerRank, static_cast<char>(rank + 1)); }

/// A trainer makes the folders that are missing, and a check must leave none behind.
fs::path nearest_existing(fs::path folder) {
  std::error_code ignored;
  while (folder.has_relative_path() && !fs::exists(fs::symlink_status(folder, ignored)))
    folder = folder.parent_path();
  return folder.empty() ? "." : folder;
}

class TrialSave {
 public:
  TrialSave(World& world, const fs::path& folder) : world_(world), host_(world.state()->host()) {
    const auto name = concat(".tandem-doctor-", std::hex, std::random_device()());
    path_ = host_.broadcast("doctor", nearest_existing(folder) / name);
  }
  ~TrialSave() {
    lock_.reset();
    std::error_code ignored;
    if (world_.rank() == 0) fs::remove_all(path_, ignored);
  }
  TrialSave(const TrialSave&) = delete;
  TrialSave& operator=(const TrialSave&) = delete;

  // Each returns the cause of a failure, or nothing.
  std::string lock() {
    return on_all([&] {
      if (world_.rank() != 0) return;
      make_folder(path_);
      lock_.emplace(path_);
    });
  }
  std::string check_shared() {
    const auto token = host_.broadcast("doctor", lock_ ? lock_->token() : "");
    return on_all([&] {
      try {
        FolderLock::check_shared(path_, token);
      } catch (const Error&) {
        throw Error("its host ", host_name(), " does not see what rank 0 writes there");
      }
    });
  }
  std::string write() {
    return on_all([&] {
      write_file(file_of(world_.rank()) += ".new", content_of(world_.rank()));
      rename_durably(file_of(world_.rank()) += ".new", file_of(world_.rank()));
    });
  }
  std::string read() {
    // The rank half the world away is on another host, if there are several.
    const int other = (world_.rank() + (world_.size() / 2)) % world_.size();
    return on_all([&] {
      if (InputFile(file_of(other)).head(kBytesPerRank + 1) != content_of(other))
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
  HostChannel& host_;
  fs::path path_;
  std::optional<FolderLock> lock_;
};

}  // namespace

Findings check_folder(World& world, const fs::path& folder) {
  const auto name = concat("'", folder.string(), "'");
  const auto failure = [&](const char* what, const std::string& cause, const char* advice) {
    return Findings{{Verdict::kFailure, concat(name, what, cause), advice}};
  };
  constexpr const char* kUnwritable =
      "Pass --out a folder that your user may write on every host, with room and quota to spare";

  TrialSave save(world, folder);
  if (const auto cause = save.lock(); !cause.empty())
    return failure(" is not writable; ", cause, kUnwritable);
  if (const auto cause = save.check_shared(); !cause.empty()) {
    return failure(" is not shared; ", cause,
                   "Pass --out a folder on a file system that all hosts mount under the same path, "
                   "such as NFS or Lustre");
  }
  const auto start = Clock::now();
  if (const auto cause = save.write(); !cause.empty())
    return failure(" is not writable; ", cause, kUnwritable);
  const Seconds taken = Clock::now() - start;
  if (const auto cause = save.read(); !cause.empty()) {
    return failure(" does not give back what was written; ", cause,
                   "Use another file system, or mount this one so that hosts see each other's "
                   "files at once (for NFS, lookupcache=positive)");
  }
  std::error_code ignored;
  const auto free_bytes = static_cast<double>(fs::space(save.path(), ignored).available);
  // One host cannot tell whether others would see it.
  const char* shared = world.local_size() < world.size() ? "shared and " : "";
  return {{.fact = concat(name, " is ", shared, "writable, at ",
                          format_fixed(kBytesPerRank / 1e6 * world.size() / taken.count(), 0),
                          " MB/s, with ", format_fixed(free_bytes / 1e9, 1), " GB free")}};
}

}  // namespace tandem::detail::doctor
