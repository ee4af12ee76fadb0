#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "world_state.h"

namespace tandem::detail {

using ByteSink = std::function<void(std::string_view)>;
/// Gives a sink its bytes, piece by piece.
using ByteSource = std::function<void(const ByteSink&)>;

/// One rank's share of a checkpoint.
struct Part {
  /// Of this rank's tensors alone.
  Manifest manifest;
  /// Its safetensors file. `data` is complete once `copied` is reached.
  std::string header;
  std::vector<std::string_view> data;
  /// In place of `data` if there is no snapshot: reads the tensors that training uses.
  ByteSource live;
  std::shared_ptr<void> memory;
  std::unique_ptr<Event> copied;
  /// Owns the offloaded tensors that some of `data` points into. They do not change while `hold`
  /// lives, which is until they are written.
  std::shared_ptr<void> offloaded;
  std::shared_ptr<void> hold;
};

/// Writes checkpoints on a thread of its own. Once every rank's part is on the disk, rank 0 commits
/// them and prunes, whatever the trainer is doing by then.
class Writer {
 public:
  /// `token` is the lock's. `attached` goes into each checkpoint. Rank 0's thread calls `prune`
  /// after each commit. All ranks construct it.
  Writer(WorldState& world, CheckpointFolder folder, std::string token, std::function<void()> prune,
         Texts attached);
  /// Unless it was closed, abandons the save under way, and waits for no other rank.
  ~Writer();
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  /// All ranks call it, after `wait`. Returns once training may change the tensors: for a `live`
  /// part, when this rank's file is written or has failed.
  void start(Part part);
  /// Whether `wait` is known to throw. Local.
  bool has_failed() const { return failed_; }
  /// Returns when no save is under way. Throws on all ranks if one failed. All ranks call it.
  void wait();
  /// All ranks call it, after `wait`.
  void close();

 private:
  void run(std::shared_ptr<void> hold, std::promise<void> written);
  std::string write_part();
  Manifest::File write(const std::string& name, const ByteSource& source) const;
  std::string commit_parts(const std::vector<std::string>& reports);

  WorldState& world_;
  CheckpointFolder folder_;
  std::string token_;
  std::function<void()> prune_;
  Texts attached_;
  std::unique_ptr<SideChannel> channel_;
  int saves_ = 0;

  // Only the thread uses these until it is joined.
  Part part_;
  std::filesystem::path draft_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::thread thread_;
};

}  // namespace tandem::detail
