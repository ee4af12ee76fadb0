// For a build without CUDA, in which no device is a GPU.
#include "kernels/cuda/gpu.h"
#include "tandem/error.h"

namespace tandem::detail::cuda {
namespace {

[[noreturn]] void refuse() {
  throw Error("[kernels] this Tandem was built without CUDA; build it against a CUDA libtorch");
}

}  // namespace

std::vector<Program> all_programs(const std::string& /*architecture*/) { refuse(); }

std::vector<KernelUsage> measure_usage(const Program& /*program*/) { refuse(); }

Gpu& Gpu::at(int /*index*/) { refuse(); }

void Gpu::launch(Kernel /*kernel*/, Format /*format*/, Grid /*grid*/, void* /*arguments*/,
                 Stream /*stream*/) {
  refuse();
}

}  // namespace tandem::detail::cuda
