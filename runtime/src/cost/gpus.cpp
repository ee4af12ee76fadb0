#include "cost/gpus.h"

#include <algorithm>
#include <array>
#include <string>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

// A variant follows its model's plain entry. Memory is what CUDA offers, rounded down.
constexpr auto kGpus = std::to_array<Gpu>({
    {"a100", "A100", "", 312e12, 19.5e12, 64, 79, 2039e9, 300e9, 25e9, 32e9, false},
    {"a100-40gb", "A100", "40GB", 312e12, 19.5e12, 64, 39, 1555e9, 300e9, 25e9, 32e9, false},
    {"h100", "H100", "", 989e12, 67e12, 128, 79, 3350e9, 450e9, 50e9, 64e9, true},
    {"h100-pcie", "H100", "PCIe", 756e12, 51e12, 128, 79, 2000e9, 64e9, 50e9, 64e9, true},
    {"h100-nvl", "H100", "NVL", 835e12, 60e12, 128, 93, 3900e9, 64e9, 50e9, 64e9, true},
    {"h200", "H200", "", 989e12, 67e12, 128, 139, 4800e9, 450e9, 50e9, 64e9, true},
    {"h200-nvl", "H200", "NVL", 835e12, 60e12, 128, 139, 4800e9, 64e9, 50e9, 64e9, true},
    {"b200", "B200", "", 2250e12, 75e12, 128, 178, 8000e9, 900e9, 50e9, 64e9, true},
});

}  // namespace

std::span<const Gpu> known_gpus() { return kGpus; }

const Gpu* find_gpu(std::string_view cuda_device_name) {
  std::string words = concat(' ', cuda_device_name, ' ');
  std::ranges::replace(words, '-', ' ');
  const auto has = [&](std::string_view word) {
    return word.empty() || words.find(concat(' ', word, ' ')) != std::string::npos;
  };
  if (has("MIG")) return nullptr;
  const Gpu* found = nullptr;
  for (const auto& gpu : kGpus) {
    if (has(gpu.model) && has(gpu.variant)) found = &gpu;
  }
  return found;
}

std::optional<double> peak_flops(std::string_view cuda_device_name, bool half_precision) {
  const Gpu* gpu = find_gpu(cuda_device_name);
  if (gpu == nullptr) return std::nullopt;
  return half_precision ? gpu->half_flops : gpu->float_flops;
}

}  // namespace tandem::detail
