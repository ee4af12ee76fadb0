#include "devices.h"

#include <cstdlib>
#include <fstream>
#include <map>

#include "host_name.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

}  // namespace

bool has_nvidia_hardware(const fs::path& root) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(root / "dev", ignored)) {
    const auto name = entry.path().filename().string();
    if (name.starts_with("nvidia") && name.find_first_of("0123456789") == 6) return true;
  }
  // A container sees its host's PCI bus, also when it was given none of the GPUs.
  if (fs::exists(root / ".dockerenv", ignored) || fs::exists(root / "run/.containerenv", ignored) ||
      fs::exists(root / "run/secrets/kubernetes.io", ignored)) {
    return false;
  }
  for (const auto& entry : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
    std::string vendor;
    std::string kind;
    std::ifstream(entry.path() / "vendor") >> vendor;
    std::ifstream(entry.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return false;
}

DeviceKind choose_device(DeviceKind wanted, const Gpus& gpus, bool hardware_present) {
  if (wanted == DeviceKind::kCpu) return DeviceKind::kCpu;
  if (gpus.count > 0) return DeviceKind::kCuda;
  if (wanted == DeviceKind::kCuda) {
    throw Error("[World] device cuda was asked for, but no GPU can be used: ", gpus.problem);
  }
  if (hardware_present) {
    throw Error("[World] this host has an NVIDIA GPU that cannot be used: ", gpus.problem,
                ". To train on the CPU all the same, ask for device cpu");
  }
  return DeviceKind::kCpu;
}

void check_gpus_not_shared(HostChannel& host, const std::string& gpu_id) {
  // With different values of NCCL_HOSTID, NCCL takes ranks for those of different hosts.
  const char* host_id = std::getenv("NCCL_HOSTID");
  const auto gpus = host.all_gather(
      "World", concat(host_name(), '\n', host_id != nullptr ? host_id : "", gpu_id));
  std::map<std::string, int> users;
  for (int rank = 0; rank < host.size(); ++rank) {
    const auto& gpu = gpus[rank];
    if (const auto [user, is_first] = users.emplace(gpu, rank); !is_first) {
      throw Error("[World] ranks ", user->second, " and ", rank, " have the same GPU of ",
                  gpu.substr(0, gpu.find('\n')),
                  "; start at most one rank per GPU, and show each rank either all of its host's "
                  "GPUs or one of its own (CUDA_VISIBLE_DEVICES)");
    }
  }
}

}  // namespace tandem::detail
