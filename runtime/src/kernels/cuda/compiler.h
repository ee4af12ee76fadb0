#pragma once

#include <cstdint>
#include <string>
#include <vector>

// From the kernels' text to a cubin, by the NVRTC that comes with libtorch. It needs no GPU.
namespace tandem::detail::cuda {

enum class Format : std::uint8_t { kFp32, kBf16, kFp16 };

inline constexpr int kLeastFp8Capability = 89;

/// As in the kernels' sources and symbols.
constexpr const char* name_of(Format format) {
  constexpr const char* kNames[] = {"Fp32", "Bf16", "Fp16"};
  return kNames[static_cast<int>(format)];
}

/// One of the .cu files, for one format and one kind of GPU.
struct Program {
  /// Without its extension.
  std::string file;
  Format format;
  /// Such as "sm_90".
  std::string architecture;
};

/// All that there are for this kind of GPU.
std::vector<Program> all_programs(const std::string& architecture);

/// Everything that decides the cubin: source, options and NVRTC's version.
std::string identity_of(const Program& program);

/// Throws with the compiler's messages.
std::string compile(const Program& program);

struct KernelUsage {
  std::string kernel;
  int registers;
  int spilled_bytes;
};

/// Compiles it, for what the assembler says of each kernel.
std::vector<KernelUsage> measure_usage(const Program& program);

}  // namespace tandem::detail::cuda
