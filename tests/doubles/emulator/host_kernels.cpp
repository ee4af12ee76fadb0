// The GPU's kernels, from their own sources, in each format.
#include "doubles/emulator/cuda_language.h"

// NOLINTBEGIN(bugprone-suspicious-include, misc-definitions-in-headers)
namespace tandem::detail::cuda {
namespace {

constexpr const char* kPlanted = "";

namespace fp32 {
#define TANDEM_FORMAT Fp32
#include "doubles/emulator/layer_kernels.inc"
#include "kernels/cuda/sort.cu"
#include "kernels/cuda/update.cu"
#undef TANDEM_FORMAT
}  // namespace fp32

namespace bf16 {
#define TANDEM_FORMAT Bf16
#include "doubles/emulator/layer_kernels.inc"
#include "kernels/cuda/fp8.cu"
#include "kernels/cuda/rounding.cu"
#include "kernels/cuda/update.cu"
#undef TANDEM_FORMAT
}  // namespace bf16

namespace fp16 {
#define TANDEM_FORMAT Fp16
#include "doubles/emulator/layer_kernels.inc"
#undef TANDEM_FORMAT
}  // namespace fp16

}  // namespace
}  // namespace tandem::detail::cuda
// NOLINTEND(bugprone-suspicious-include, misc-definitions-in-headers)
