#include "engine/tensor_uses.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <utility>

namespace tandem::detail {
namespace {

namespace autograd = torch::autograd;

bool is_in_backward() { return autograd::get_current_graph_task_id() != -1; }

// A tensor forwards these calls to its AutogradMeta, where they are virtual.
class ObservedMeta final : public autograd::AutogradMeta {
 public:
  ObservedMeta(const at::Tensor& leaf, std::function<void(TensorUse)> observer)
      : AutogradMeta(leaf.unsafeGetTensorImpl(), leaf.requires_grad()),
        observer_(std::move(observer)) {
    if (auto* former = autograd::impl::get_autograd_meta(leaf)) {
      name_ = std::move(former->name_);
      hooks_ = std::move(former->hooks_);
      cpp_hooks_list_ = std::move(former->cpp_hooks_list_);
    }
  }

  const at::Tensor& grad() const override {
    if (!is_in_backward()) observer_(TensorUse::kGrad);
    return grad_;
  }
  at::Tensor& mutable_grad() override {
    observer_(is_in_backward() ? TensorUse::kAccumulation : TensorUse::kMutableGrad);
    return grad_;
  }
  // Every operator with a derivative asks its operands for one in forward mode.
  const at::Tensor& fw_grad(std::uint64_t level, const at::TensorBase& self) const override {
    observer_(TensorUse::kOperand);
    return AutogradMeta::fw_grad(level, self);
  }

 private:
  std::function<void(TensorUse)> observer_;
};

}  // namespace

void observe_uses(const at::Tensor& leaf, std::function<void(TensorUse)> observer) {
  leaf.unsafeGetTensorImpl()->set_autograd_meta(
      std::make_unique<ObservedMeta>(leaf, std::move(observer)));
}

}  // namespace tandem::detail
