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

  /// Throws now if a write to `path` would be refused later: a trace replaces no file but an
  /// earlier trace, and goes into no checkpoint. Local.
  static void check_path(const std::filesystem::path& path);

  /// Has rank 0 write the lanes of all ranks. All ranks call it.
  void write(const std::filesystem::path& path);
  /// Writes those of this rank. Local, but it waits for the transfers that were recorded.
  void write_own(const std::filesystem::path& path);

 private:
  std::unique_ptr<detail::TraceState> state_;
};

}  // namespace tandem
