#pragma once

namespace tandem::detail {

/// While any exists, libtorch uses deterministic algorithms in the whole process, and throws where
/// it has none. The last one to be destroyed restores the settings that the first one found.
class DeterministicMode {
 public:
  DeterministicMode();
  ~DeterministicMode();
  DeterministicMode(const DeterministicMode&) = delete;
  DeterministicMode& operator=(const DeterministicMode&) = delete;
};

/// Warns unless NCCL_ALGO rules out the algorithms that sum in no fixed order. NCCL has read that
/// variable by the time a world exists, so it is too late to set it.
void warn_if_nccl_is_nondeterministic();

}  // namespace tandem::detail
