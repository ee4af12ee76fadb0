#include "engine/weight_call.h"

#include <utility>

#include "engine/hooks.h"
#include "engine/unit.h"
#include "tandem/detail/call.h"

namespace tandem::detail {

at::Tensor call_with_weight(const at::Tensor& weight, std::vector<at::Tensor> inputs,
                            const std::function<at::Tensor()>& compute) {
  const auto owner = weight.defined() ? handle_of(weight) : UnitHandle();
  if (!owner || owner.unit()->binding().is_bound()) return compute();
  owner.unit()->note_weight_call();
  torch::nn::Module stateless;  // only a recomputation would read it
  Call call(owner, stateless, std::move(inputs));
  at::Tensor result;
  try {
    result = compute();
  } catch (...) {
    call.fail();
  }
  call.finish({&result});
  return result;
}

}  // namespace tandem::detail
