#include "nn/expert_checks.h"

#include <limits>

#include "nn/fp8_products.h"
#include "nn/products.h"
#include "tandem/error.h"
#include "tandem/expert_weights.h"

namespace tandem::detail {

void check_top_k(const char* call, std::int64_t top_k, std::int64_t count) {
  if (top_k < 1 || top_k > count)
    throw Error("[", call, "] top_k is ", top_k, " with ", count, " experts; use 1 to ", count);
}

CheckedExperts check_experts(const char* call, const at::Tensor& x,
                             const nn::ExpertWeights& weights, const nn::ExpertOptions& options) {
  if (!x.defined() || x.dim() == 0 || x.size(-1) == 0)
    throw Error("[", call, "] the input needs a last dimension, of 1 or more");
  const auto& [router, gate_up, down] = weights;
  if (!router.defined() || !gate_up.defined() || !down.defined())
    throw Error("[", call, "] a weight is undefined; set router, gate_up and down");
  const auto width = x.size(-1);
  CheckedExperts checked{with_fp8(call, checked_layers(call, {{router}}, width))[0],
                         expert_group(gate_up)};
  if (checked.router.fp8)
    throw Error("[", call, "] the router is in FP8; call forbid_fp8 on it before sharding");
  if (expert_group(down) != checked.group) {
    throw Error("[", call, "] only one of gate_up and down is shared out among an expert group; ",
                "call mark_experts on both before sharding");
  }
  const auto count = router.size(0);
  check_top_k(call, options.top_k, count);
  const int members = checked.group ? checked.group->size() : 1;
  const auto own = count / members;
  if (count % members != 0 || down.dim() != 3 || down.size(0) != own || down.size(1) != width ||
      down.size(2) == 0 || gate_up.sizes() != at::IntArrayRef{own, 2 * down.size(2), width}) {
    throw Error("[", call, "] gate_up is ", gate_up.sizes(), " and down ", down.sizes(),
                "; for a router of ", router.sizes(), " and an expert size of ", members,
                " they must be [", own, ", 2 * inner width, ", width, "] and [", own, ", ", width,
                ", inner width]");
  }
  const auto tokens = x.numel() / width;
  const auto most = std::numeric_limits<std::int32_t>::max() / options.top_k / members;
  if (tokens > most) {
    throw Error("[", call, "] the input has ", tokens,
                " tokens, whose choices int32 cannot count; ", "pass at most ", most, " at a time");
  }
  return checked;
}

}  // namespace tandem::detail
