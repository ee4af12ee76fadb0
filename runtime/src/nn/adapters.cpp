#include "nn/adapters.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>

#include "engine/weight_gradient.h"
#include "kernels/table.h"
#include "nn/products.h"

namespace tandem::detail {

Adapters::Adapters(const std::vector<nn::Affine>& layers) {
  std::int64_t column = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto& layer = layers[i];
    if (layer.lora_a.defined()) {
      parts_.push_back({layer.lora_a, layer.lora_b, layer.lora_scale, i, rank_, column});
      rank_ += layer.lora_a.size(0);
    }
    column += layer.weight.size(0);
  }
  cover_all_ = parts_.size() == layers.size();
}

at::Tensor Adapters::make_inner(const at::Tensor& like) const {
  if (empty()) return {};
  return at::empty({c10::multiply_integers(like.sizes().slice(0, like.dim() - 1)), rank_},
                   like.options());
}

at::Tensor Adapters::joined_a() const {
  if (parts_.size() == 1) return parts_[0].a;
  Tensors all;
  for (const auto& part : parts_) all.push_back(part.a);
  return at::cat(all);
}

void Adapters::apply_scales(const at::Tensor& inner) const {
  const double first = parts_[0].scale;
  if (std::ranges::count(parts_, first, &Part::scale) < std::ssize(parts_)) {
    for (const auto& part : parts_) part.of_inner(inner).mul_(part.scale);
  } else if (first != 1) {
    inner.mul_(first);
  }
}

void Adapters::forward(const at::Tensor& x, const at::Tensor& inner, const at::Tensor& y,
                       bool adds) const {
  if (empty()) return;
  multiply_into(inner, x, joined_a().t(), false);
  apply_scales(inner);
  for (const auto& part : parts_)
    multiply_into(part.of_result(y), part.of_inner(inner), part.b.t(), adds);
}

at::Tensor Adapters::inner_gradient(const at::Tensor& dy) const {
  auto d_inner = make_inner(dy);
  for (const auto& part : parts_)
    multiply_into(part.of_inner(d_inner), part.of_result(dy), part.b, false);
  apply_scales(d_inner);
  return d_inner;
}

void Adapters::input_gradient(const at::Tensor& d_inner, const at::Tensor& dx, bool adds) const {
  multiply_into(dx, d_inner, joined_a(), adds);
}

Tensors Adapters::a_gradients(const at::Tensor& x, const at::Tensor& d_inner,
                              const std::vector<bool>& wanted) const {
  // Such a thin product costs what reading `x` does, so several share one.
  at::Tensor joined;
  if (std::ranges::count(wanted, true) > 1) {
    joined = at::empty({rank_, x.size(1)}, x.options().dtype(at::toOpMathType(x.scalar_type())));
    multiply_into(joined, d_inner.t(), x, false);
  }
  Tensors gradients(wanted.size());
  for (const auto& part : parts_) {
    if (!wanted[part.layer]) continue;
    const WeightGradient gradient(part.a);
    if (joined.defined()) {
      kernels::deliver(joined.narrow(0, part.first, part.a.size(0)),
                       {gradient.place, gradient.adds});
    } else {
      multiply_into(gradient.place, part.of_inner(d_inner).t(), x, gradient.adds);
    }
    gradients[part.layer] = gradient.for_autograd();
  }
  return gradients;
}

Tensors Adapters::b_gradients(const at::Tensor& inner, const at::Tensor& dy,
                              const std::vector<bool>& wanted) const {
  Tensors gradients(wanted.size());
  for (const auto& part : parts_) {
    if (!wanted[part.layer]) continue;
    const WeightGradient gradient(part.b);
    multiply_into(gradient.place, part.of_result(dy).t(), part.of_inner(inner), gradient.adds);
    gradients[part.layer] = gradient.for_autograd();
  }
  return gradients;
}

}  // namespace tandem::detail
