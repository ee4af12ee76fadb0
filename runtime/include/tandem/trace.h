#pragma once

#include <filesystem>
#include <memory>

#include "tandem/world.h"

namespace tandem {
namespace detail {
struct TraceState;
}

/// Records what the world's engines and loaders do, from its construction to the first write, as a
/// file for Perfetto. A rank keeps its first 262,144 spans, so record a few steps.
class Trace {
 public:
  /// All ranks construct it, between steps. A world has one at a time.
  explicit Trace(World& world);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Throws now if a write to `path` would be refused later. A trace may replace only an earlier
  /// trace, and may not be written into a checkpoint. Local.
  static void check_path(const std::filesystem::path& path);

  /// Rank 0 writes the spans of all ranks. All ranks call it.
  void write(const std::filesystem::path& path);
  /// Writes this rank's spans. Local, but it waits for the transfers that were recorded.
  void write_own(const std::filesystem::path& path);

 private:
  std::unique_ptr<detail::TraceState> state_;
};

}  // namespace tandem
