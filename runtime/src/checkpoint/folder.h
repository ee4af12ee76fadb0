#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace tandem::detail {

/// The checkpoints of one run. Each is a folder that gets its final name only once it is complete,
/// and is renamed before it is deleted. Only the holder of the lock may change anything.
class CheckpointFolder {
 public:
  struct Item {
    std::int64_t step;
    /// From 1. A step that is saved again gets a new name, so that one copy always exists.
    std::int64_t revision;
    std::filesystem::path path;
  };

  explicit CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {}
  const std::filesystem::path& path() const { return path_; }

  /// The committed ones, newest first.
  std::vector<Item> list() const;
  /// Where a save is written until it is complete. `tag` is new for each.
  std::filesystem::path draft(const std::string& tag) const;
  void commit(const std::filesystem::path& draft, std::int64_t step) const;
  /// Deletes drafts. What cannot be deleted gets a warning.
  void sweep() const;
  /// Deletes `checkpoints` and all drafts. Throws if a checkpoint cannot be renamed.
  void remove(const std::vector<std::filesystem::path>& checkpoints) const;
  /// Takes one out of the list, but leaves it on the disk with `reason` in its name. Returns where.
  static std::filesystem::path set_aside(const std::filesystem::path& checkpoint,
                                         const std::string& reason);

 private:
  std::filesystem::path path_;
};

/// The checkpoints that a user means by `path`: that checkpoint, or those in it or in its
/// "checkpoints" folder, newest first. Throws if there is none.
std::vector<std::filesystem::path> find_checkpoints(const std::filesystem::path& path);

/// Throws if `output`, by whatever path or link, is or lies in a checkpoint, or in a place that a
/// run needs for a later one.
void check_outside_checkpoints(const std::filesystem::path& output);

}  // namespace tandem::detail
