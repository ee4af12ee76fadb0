// cudart's calls for kernels. They get a real cubin, and run that kernel's source on the host.
#include <cuda_runtime_api.h>
#include <elf.h>

#include <cstring>
#include <list>
#include <string_view>

#include "doubles/device_model.h"
#include "doubles/emulator/emulator.h"
#include "tandem/error.h"

using namespace tandem::test;           // NOLINT(google-build-using-namespace)
using namespace tandem::test::doubles;  // NOLINT(google-build-using-namespace)

namespace {

/// A library is its cubin, and a kernel its symbol.
template <typename Handle>
Handle keep(std::string text) {
  static auto* const all = new std::list<std::string>;
  return reinterpret_cast<Handle>(&all->emplace_back(std::move(text)));
}

const std::string& text_of(const void* handle) { return *static_cast<const std::string*>(handle); }

}  // namespace

extern "C" {

cudaError_t TANDEM_DOUBLE(cudaLibraryLoadData)(cudaLibrary_t* library, const void* code,
                                               cudaJitOption* /*options*/, void** /*values*/,
                                               unsigned /*count*/, cudaLibraryOption* /*more*/,
                                               void** /*more_values*/, unsigned /*more_count*/) {
  const auto lock = lock_model();
  Elf64_Ehdr header;
  std::memcpy(&header, code, sizeof(header));
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA ||
      should_fail("cudaLibraryLoadData")) {
    return cudaErrorInvalidKernelImage;
  }
  *library = keep<cudaLibrary_t>({static_cast<const char*>(code), header.e_shoff});
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaLibraryGetKernel)(cudaKernel_t* kernel, cudaLibrary_t library,
                                                const char* symbol) {
  const auto lock = lock_model();
  if (text_of(library).find(std::string(".text.") + symbol + '\0') == std::string::npos)
    return cudaErrorSymbolNotFound;
  *kernel = keep<cudaKernel_t>(symbol);
  return cudaSuccess;
}

// The launch declares the very ranges that the kernel is seen to read and write.
cudaError_t TANDEM_DOUBLE(cudaLaunchKernel)(const void* kernel, dim3 grid, dim3 block,
                                            void** arguments, std::size_t /*shared_bytes*/,
                                            cudaStream_t handle) {
  const auto lock = lock_model();
  const auto& symbol = text_of(kernel);
  if (handle != nullptr) report_violation(symbol + " is launched on another stream than compute");
  Stream& stream = use_stream(handle, "cudaLaunchKernel");
  try {
    for (const auto& range : emulator::launch(symbol, {grid.x, grid.y}, block.x, arguments[0]))
      touch(stream, range, symbol + (range.writes ? "'s write" : "'s read"));
  } catch (const tandem::Error& fault) {
    report_violation(symbol + ": " + fault.what());
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // extern "C"
