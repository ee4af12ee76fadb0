#include "devices.h"

namespace tandem::detail {

Gpus find_gpus() {
  return {.problem = "this Tandem was built without CUDA; build it against a CUDA libtorch"};
}

std::unique_ptr<Backend> make_cuda_backend(HostChannel& /*host*/, Journal& /*journal*/,
                                           Watchdog& /*watchdog*/, const Placement& /*placement*/) {
  throw Error("[World] ", find_gpus().problem);
}

}  // namespace tandem::detail
