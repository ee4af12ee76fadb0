#include "kernels/cuda/gpu.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <mutex>

#include "cuda/handles.h"
#include "kernels/cuda/cubin_cache.h"
#include "tandem/error.h"

namespace tandem::detail::cuda {
namespace {

// libtorch's next check of a launch must not find an error that has been dealt with here.
void check_and_clear(cudaError_t status, const char* call) {
  if (status != cudaSuccess) cudaGetLastError();
  check_cuda(status, call);
}

#if CUDART_VERSION >= 12080
void* load_library(const Program& program) {
  // CUDA may read it as late as at a kernel's first launch.
  static auto* const cubins = new std::map<std::string, std::string>;
  const auto identity = identity_of(program);
  auto& cubin = (*cubins)[identity];
  if (cubin.empty())
    cubin = cached_cubin(cubin_folder(), identity, [&] { return compile(program); });
  cudaLibrary_t library = nullptr;
  check_and_clear(
      cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "cudaLibraryLoadData");
  return library;
}

const void* find_kernel(void* library, const std::string& symbol) {
  cudaKernel_t kernel = nullptr;
  check_and_clear(
      cudaLibraryGetKernel(&kernel, static_cast<cudaLibrary_t>(library), symbol.c_str()),
      "cudaLibraryGetKernel");
  return kernel;
}
#else
void* load_library(const Program& /*program*/) {
  throw Error("loading it needs a libtorch for CUDA 12.8 or later");
}

const void* find_kernel(void* /*library*/, const std::string& /*symbol*/) { return nullptr; }
#endif

// For what the GPUs of a process share.
std::mutex& process_mutex() {
  static std::mutex mutex;
  return mutex;
}

}  // namespace

Gpu& Gpu::at(int index) {
  static auto* const gpus = new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(process_mutex());
  auto& gpu = (*gpus)[index];
  if (!gpu) gpu.reset(new Gpu(index));  // NOLINT(modernize-make-unique): it is private
  return *gpu;
}

Gpu::Gpu(int index) {
  cudaDeviceProp properties{};
  check_and_clear(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  capability_ = (10 * properties.major) + properties.minor;
  multiprocessors_ = properties.multiProcessorCount;
}

const void* Gpu::find(Kernel kernel, Format format) {
  const std::scoped_lock lock(process_mutex());
  auto& handle = kernels_[{kernel.name, format}];
  if (handle != nullptr) return handle;
  auto& library = libraries_[{kernel.file, format}];
  if (library == nullptr) library = load_library({kernel.file, format, concat("sm_", capability_)});
  return handle = find_kernel(library, concat("tandem_", kernel.name, "_", name_of(format)));
}

void Gpu::launch(Kernel kernel, Format format, Grid grid, void* arguments, Stream stream) {
  if (grid.x == 0 || grid.y == 0) return;
  const dim3 blocks(std::min<Index>(grid.x, 0x7fffffff), std::min<Index>(grid.y, 0xffff));
  check_and_clear(cudaLaunchKernel(find(kernel, format), blocks, dim3(grid.threads), &arguments, 0,
                                   native(stream)),
                  "cudaLaunchKernel");
}

}  // namespace tandem::detail::cuda
