#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "world_state.h"

namespace tandem::detail {

/// The pinned host memory in which a world's engines and optimizers keep what they offload.
class HostMemory {
 public:
  struct Account;

  /// For `WorldState::shared`; use `of`.
  HostMemory();
  ~HostMemory();
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;

  static HostMemory& of(WorldState& world);
  /// The one whose memory `tensor` views. Null if there is none, if `tensor` is empty, or if that
  /// world has been destroyed. Ask this and not `is_cpu`, since a rank's device may be the CPU.
  static HostMemory* owner_of(const at::Tensor& tensor);

  /// Where the world computes.
  at::Device device() const;

  /// Gives this rank its equal part of what the host has available now. No rank of the host may
  /// allocate until all have called it. `root` is the folder that holds /proc and /sys.
  void measure(const std::filesystem::path& root = "/");
  const std::filesystem::path& system_root() const;
  /// Of what is offloaded, so that an error advises only what would help.
  void set_state_dtype(at::ScalarType dtype) { state_dtype_ = dtype; }
  /// Throws unless `bytes` more fit in that part, and in what is available now. `what` names them,
  /// as in "master weights".
  void require(std::int64_t bytes, std::string_view what) const;
  /// Flat zeros, as a CPU tensor that may outlive the world. It calls `require` first. A
  /// `MemoryMeter` does not count it.
  at::Tensor allocate(std::int64_t length, at::ScalarType dtype, std::string_view what);
  /// The bytes of those tensors that still exist.
  std::int64_t allocated() const;

  /// For a thread that reads those tensors in the background: nothing changes them while the result
  /// lives. Any thread may release it.
  std::shared_ptr<void> hold_for_reading();
  /// Precedes any change of those tensors. The timeout of all ranks is paused while it waits.
  void wait_for_readers();

 private:
  [[noreturn]] void throw_too_little(const std::string& problem) const;

  WorldState* world_ = nullptr;
  at::ScalarType state_dtype_ = at::kFloat;
  std::shared_ptr<Account> account_;
};

inline bool is_offloaded(const at::Tensor& tensor) {
  return HostMemory::owner_of(tensor) != nullptr;
}

}  // namespace tandem::detail
