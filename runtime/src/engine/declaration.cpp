#include "engine/declaration.h"

#include <torch/csrc/autograd/variable.h>

#include <memory>

#include "engine/hooks.h"
#include "tandem/error.h"

namespace tandem::detail {

Declaration* declaration_of(const at::Tensor& tensor) {
  if (!tensor.defined() || torch::autograd::impl::get_autograd_meta(tensor) == nullptr)
    return nullptr;
  return dynamic_cast<Declaration*>(torch::autograd::impl::post_acc_grad_hooks(tensor).get());
}

Declaration& declaration_for(const char* call, const at::Tensor& tensor, const std::string& what) {
  if (!tensor.defined() || !tensor.is_floating_point() || !tensor.is_leaf())
    throw Error("[", call, "] ", what, " is not a floating-point parameter");
  if (owner_of(tensor)) {
    throw Error("[", call, "] ", what, " has been sharded already; call ", call,
                " before engine.shard, or for a parameter in no unit before engine.attach");
  }
  if (declaration_of(tensor) == nullptr)
    torch::autograd::impl::set_post_acc_grad_hooks(tensor, std::make_unique<Declaration>());
  return *declaration_of(tensor);
}

}  // namespace tandem::detail
