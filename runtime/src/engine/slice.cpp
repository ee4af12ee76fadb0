#include "engine/slice.h"

#include <ATen/record_function.h>

#include <memory>
#include <optional>
#include <utility>

namespace tandem::detail {
namespace {

thread_local std::optional<at::CallbackHandle> recorder;
thread_local int operator_depth = 0;
thread_local const void* last_asked_for_dim = nullptr;

class SliceImpl final : public c10::TensorImpl {
 public:
  SliceImpl(c10::Storage storage, const at::Tensor& shard, std::int64_t start, std::int64_t length)
      : TensorImpl(std::move(storage), shard.key_set(), shard.dtype()) {
    set_sizes_contiguous({length});
    TensorImpl::set_storage_offset(start);
    set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  }

  ShapeQuestions take_questions() { return std::exchange(questions_, {}); }

  using TensorImpl::shallow_copy_and_detach;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& /*fresh*/,
                                                         bool allows_changes) const override {
    return TensorImpl::shallow_copy_and_detach(version_counter(), allows_changes);
  }

 private:
  static bool is_programs_call() { return recorder && operator_depth == 0; }

  std::int64_t dim_custom() const override {
    if (is_programs_call()) {
      questions_.shape = true;
      const void* last = std::exchange(last_asked_for_dim, this);
      if (last != nullptr && last != this) questions_.dim_alone = true;
    }
    return TensorImpl::dim_custom();
  }
  at::IntArrayRef sizes_custom() const override {
    if (is_programs_call()) questions_.shape = true;
    return TensorImpl::sizes_custom();
  }
  // An accessor asks for dim() and then for these.
  at::IntArrayRef strides_custom() const override {
    last_asked_for_dim = nullptr;
    return TensorImpl::strides_custom();
  }
  // libtorch's would ask for dim().
  std::int64_t size_custom(std::int64_t dimension) const override {
    return sizes_default()[c10::maybe_wrap_dim(dimension, dim_default(), false)];
  }

  mutable ShapeQuestions questions_;
};

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& /*call*/) {
  ++operator_depth;
  last_asked_for_dim = nullptr;
  return nullptr;
}

void leave_operator(const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
  --operator_depth;
}

}  // namespace

at::Tensor make_slice(const c10::Storage& storage, const at::Tensor& shard, std::int64_t start,
                      std::int64_t length) {
  return at::detail::make_tensor<SliceImpl>(storage, shard, start, length);
}

bool is_slice(const at::Tensor& tensor) {
  return dynamic_cast<const SliceImpl*>(tensor.unsafeGetTensorImpl()) != nullptr;
}

ShapeQuestions take_shape_questions(const at::Tensor& slice) {
  return dynamic_cast<SliceImpl&>(*slice.unsafeGetTensorImpl()).take_questions();
}

void record_shape_questions(bool on) {
  if (on == recorder.has_value()) return;
  if (recorder) at::removeCallback(*recorder);
  recorder.reset();
  last_asked_for_dim = nullptr;
  if (!on) return;
  recorder = at::addThreadLocalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                            .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace tandem::detail
