#include "engine/binding.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "tandem/error.h"

namespace tandem::detail {

void set_version(const at::Tensor& tensor, std::int64_t version) {
  auto counter = torch::autograd::impl::version_counter(tensor);  // a handle to the shared count
  counter.set_version(version);
}

at::Tensor either_flag(at::Tensor first, at::Tensor second) {
  if (first.defined() && second.defined()) return first | second;
  return first.defined() ? std::move(first) : std::move(second);
}

// An opaque parameter starts at the element whose number is that of its first byte.
Binding::Binding(at::Device device, std::int64_t bytes, at::Tensor local)
    : storage_(device, bytes),
      local_(std::move(local)),
      local_storage_(device, local_.defined() ? local_.numel() : 0),
      opaque_(device, bytes * static_cast<std::int64_t>(sizeof(float))) {}

void Binding::adopt(const Parameter& parameter) {
  const auto& tensor = parameter.tensor;
  if (tensor.is_view()) {
    // Autograd's record of the view would keep the base's memory alive.
    const bool trained = tensor.requires_grad();
    tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    tensor.set_requires_grad(trained);
  }
  tensor.mutable_grad().reset();
  torch::autograd::impl::set_version_counter(tensor, c10::VariableVersion(0));
  const WatchedStorage* storage = parameter.in_fp8 ? &opaque_ : &storage_;
  auto byte_start = parameter.slot.byte_start;
  if (local_.defined() && parameter.slot.expert_size > 1) {
    storage = &local_storage_;
    byte_start -= static_cast<std::int64_t>(storage_.storage().nbytes());
  }
  point(views_.emplace_back(View{tensor, parameter.dtype, parameter.local_shape(),
                                 byte_start / parameter.gathered_width(), storage}));
}

void Binding::set_unbound_error(const std::string& message) {
  unbound_error_ = message;
  if (!bound_) forbid_access();
}

void Binding::forbid_access() {
  storage_.forbid_access(unbound_error_);
  if (local_.defined()) local_storage_.forbid_access(unbound_error_);
}

void Binding::point(const View& view) const {
  const auto data = at::empty({0}, at::dtype(view.dtype).device(storage_.storage().device()));
  auto* impl = data.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(view.storage->storage());
  impl->set_sizes_contiguous(view.shape);
  impl->set_storage_offset(view.offset);
  view.parameter.set_data(data);
  set_version(view.parameter, version());
}

void Binding::bind(const at::Tensor& buffer) {
  storage_.point_to(buffer);
  storage_.watch();
  if (local_.defined()) {
    local_storage_.point_to(local_);
    local_storage_.watch();
  }
  switch_to(true);
}

void Binding::unbind() {
  forbid_access();
  switch_to(false);
}

at::Tensor Binding::changed() const {
  return either_flag(storage_.changed(), local_storage_.changed());
}

void Binding::accept_local_writes() {
  if (local_.defined()) local_storage_.watch();
}

const at::Tensor& Binding::bound_bytes() const {
  if (!bound_) throw Error(unbound_error_);
  return storage_.bytes();
}

void Binding::switch_to(bool bound) {
  bound_ = bound;
  for (const auto& view : views_) set_version(view.parameter, version());
}

void Binding::invalidate_graphs() {
  version_ += 2;
  switch_to(bound_);
}

void Binding::reset_accumulators() {
  // In some versions of libtorch, this weak pointer has no default constructor.
  using Weak = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
  const Weak none(torch::autograd::Edge().function);
  for (const auto& view : views_) torch::autograd::impl::set_grad_accumulator(view.parameter, none);
}

std::optional<std::size_t> Binding::first_modified() const {
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const auto& [parameter, dtype, shape, offset, storage] = views_[i];
    if (!storage->backs(parameter) || parameter._version() != version() ||
        parameter.scalar_type() != dtype || parameter.sizes() != shape ||
        parameter.storage_offset() != offset || !parameter.is_contiguous()) {
      return i;
    }
  }
  return std::nullopt;
}

void Binding::restore() {
  for (const auto& view : views_) point(view);
}

}  // namespace tandem::detail
