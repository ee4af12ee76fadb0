#include "engine/slice.h"

#include <ATen/record_function.h>

#include <memory>
#include <optional>
#include <utility>

namespace tandem::detail {
namespace {

thread_local std::optional<at::CallbackHandle> query_callback;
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

  ShapeQueries take_queries() { return std::exchange(queries_, {}); }

  using TensorImpl::shallow_copy_and_detach;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& /*fresh*/,
                                                         bool allows_changes) const override {
    return TensorImpl::shallow_copy_and_detach(version_counter(), allows_changes);
  }

 private:
  static bool is_programs_call() { return query_callback && operator_depth == 0; }

  std::int64_t dim_custom() const override {
    if (is_programs_call()) {
      queries_.shape = true;
      const void* last = std::exchange(last_asked_for_dim, this);
      if (last != nullptr && last != this) queries_.dim_alone = true;
    }
    return TensorImpl::dim_custom();
  }
  at::IntArrayRef sizes_custom() const override {
    if (is_programs_call()) queries_.shape = true;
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

  mutable ShapeQueries queries_;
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

ShapeQueries take_shape_queries(const at::Tensor& slice) {
  return dynamic_cast<SliceImpl&>(*slice.unsafeGetTensorImpl()).take_queries();
}

void record_shape_queries(bool on) {
  if (on == query_callback.has_value()) return;
  if (query_callback) at::removeCallback(*query_callback);
  query_callback.reset();
  last_asked_for_dim = nullptr;
  if (!on) return;
  query_callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                     .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace tandem::detail
