#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "backend.h"

namespace tandem::detail {

/// The spans of a trace on this rank, by lane: one of the engine's streams, or a loader's thread.
/// Thread-safe.
class Timeline {
 public:
  static constexpr int kCompute = 0;
  static constexpr int kCommunication = 1;
  static constexpr int kUpload = 2;
  static constexpr int kDownload = 3;
  /// The loaders' threads follow, from this one on.
  static constexpr int kLoader = 4;
  static constexpr std::size_t kMostSpans = 1 << 18;

  struct Span {
    const char* kind;
    std::string name;
    int lane;
    Stamp begin;
    Stamp end;
    int weight_buffer = -1;
    int gradient_buffer = -1;
    int offload_buffer = -1;
  };

  /// A stamp of the host's current time.
  static Stamp now();
  /// The calling thread's lane, which it keeps.
  int lane_of_this_loader();

  bool is_on() const { return on_; }
  /// Throws if it is on.
  void start();
  std::vector<Span> stop();
  /// These do nothing while it is off, or full.
  void add(Span span);
  void end_step(const Stamp& end);

 private:
  std::atomic<bool> on_ = false;
  std::atomic<int> loaders_ = 0;
  std::mutex mutex_;
  std::vector<Span> spans_;
  Stamp step_begin_;
};

}  // namespace tandem::detail
