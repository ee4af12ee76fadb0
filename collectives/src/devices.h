#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "backend.h"
#include "cores.h"
#include "host_channel.h"
#include "tandem/world.h"

namespace tandem::detail {

/// Whether the system under `root` shows an NVIDIA GPU, working or not.
bool has_nvidia_hardware(const std::filesystem::path& root = "/");

/// kCpu or kCuda. Throws if a GPU is asked for, or present, and cannot be used.
DeviceKind choose_device(DeviceKind wanted, const Gpus& gpus, bool hardware_present);

/// Throws on all ranks if two of them name the same GPU, which NCCL cannot serve.
void check_gpus_not_shared(HostChannel& host, const std::string& gpu_id);

// Each back end defines its own. All ranks call them.
std::unique_ptr<Backend> make_cuda_backend(HostChannel& host, Journal& journal, Watchdog& watchdog,
                                           const Placement& placement);
std::unique_ptr<Backend> make_cpu_backend(MPI_Comm parent);

}  // namespace tandem::detail
