#include "engine/clipping_check.h"

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_set>

#include "tandem/error.h"

namespace tandem::detail {

struct ClippingCheck::State {
  std::unordered_set<const c10::StorageImpl*> storages;
  bool has_local_norm = false;
  bool scaled_by_it = false;
  std::set<double> factors;

  bool is_gradient(const c10::IValue& value) const {
    if (value.isTensorList()) {
      return std::ranges::any_of(value.toListRef(),
                                 [this](const c10::IValue& each) { return is_gradient(each); });
    }
    return value.isTensor() && value.toTensor().has_storage() &&
           storages.contains(value.toTensor().storage().unsafeGetStorageImpl());
  }

  void observe(const at::RecordFunction& call) {
    const std::string_view name = call.name();
    if (name.starts_with("tandem::")) has_local_norm = false;  // a collective
    if (call.inputs().empty() || !is_gradient(call.inputs().front())) return;
    if (name.ends_with("norm")) has_local_norm = true;
    if (!has_local_norm || !(name.ends_with("mul_") || name.ends_with("div_"))) return;
    const auto& factor = call.inputs()[1];
    if (factor.isScalar()) {
      factors.insert(factor.toScalar().toDouble());
    } else if (!factor.isTensor() ||
               !factor.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      scaled_by_it = true;
    }
  }
};

namespace {

// libtorch's callbacks are plain functions.
thread_local std::vector<std::weak_ptr<ClippingCheck::State>> live_clipping_checks;

std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call) {
  for (const auto& check : live_clipping_checks) {
    if (const auto state = check.lock()) state->observe(call);
  }
  return nullptr;
}

}  // namespace

ClippingCheck::ClippingCheck(const std::vector<at::Tensor>& gradients)
    : state_(std::make_shared<State>()),
      callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(on_operator).needsInputs(true))) {
  for (const auto& gradient : gradients)
    state_->storages.insert(gradient.storage().unsafeGetStorageImpl());
  std::erase_if(live_clipping_checks, [](const auto& check) { return check.expired(); });
  live_clipping_checks.push_back(state_);
}

ClippingCheck::~ClippingCheck() { at::removeCallback(callback_); }

std::string ClippingCheck::finish() const {
  constexpr const char* kRemedy =
      "Set EngineOptions::max_grad_norm in its place, or with a Trainer --clip; for clipping of "
      "your own, sum the squared "
      "norms with tandem::all_reduce just before you scale";
  if (state_->scaled_by_it) {
    throw Error(
        "[step] the slices' gradients were scaled after a norm of this rank's part of them, "
        "as clip_grad_norm_ does. ",
        kRemedy);
  }
  if (state_->factors.empty()) return kUnscaled;
  return concat("gradients scaled with ", *state_->factors.begin(), " after their norm (", kRemedy,
                ")");
}

}  // namespace tandem::detail
