#pragma once

namespace tandem::detail {

/// While any exists, libtorch uses deterministic algorithms in the whole process, and throws where
/// it has none. The last to go restores the settings that the first one found.
class DeterministicMode {
 public:
  DeterministicMode();
  ~DeterministicMode();
  DeterministicMode(const DeterministicMode&) = delete;
  DeterministicMode& operator=(const DeterministicMode&) = delete;
};

}  // namespace tandem::detail
