// Whether the GPUs' kernels compile, and give libtorch's results.
#include <ATen/ATen.h>

#include "doctor/checks.h"
#include "kernels/choice.h"
#include "nn/attention_routes.h"
#include "tandem/collectives.h"

namespace tandem::detail::doctor {

void check_attention(c10::Device gpu, c10::ScalarType dtype) {
  for (const int head_size : {64, 128})
    check_attention_routes(at::empty({1, 1, 1, head_size}, at::dtype(dtype).device(gpu)));
}

Findings check_kernels(World& world) {
  if (world.device_kind() != DeviceKind::kCuda) return {};
  at::set_num_threads(world.threads());
  const auto dtype = world.has_fast_bf16() ? at::kBFloat16 : at::kHalf;
  kernels::agree(*world.state(), dtype);
  for (const auto each : {at::kFloat, dtype}) check_attention(device(world), each);
  kernels::share_faults(*world.state());
  Findings findings;
  for (const auto& [name, cause] : kernels::faults()) {
    findings.push_back({Verdict::kFailure, concat(name, " fails ", cause),
                        "Training falls back on a slower call. Run tandem kernels on that rank's "
                        "GPU, and report its output as a fault of Tandem's"});
  }
  if (findings.empty()) findings.push_back({.fact = kernels::describe(device(world), dtype)});
  return findings;
}

}  // namespace tandem::detail::doctor
