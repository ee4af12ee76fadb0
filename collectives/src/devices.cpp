#include "devices.h"

#include <fstream>

namespace tandem::detail {

namespace fs = std::filesystem;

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

}  // namespace tandem::detail
