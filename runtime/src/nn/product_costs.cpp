#include "nn/product_costs.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

// The CPU multiplies half precision only into half precision, and widens that to add it.
void write_matrix_gradient(const Symbol& matrix) {
  auto& tape = *matrix.tape;
  const bool adds = tape.write_gradient(matrix);
  if (tape.is_half_on_cpu()) tape.borrow(matrix.bytes() + (adds ? matrix.elements() * kFloat : 0));
}

}  // namespace

ProductCosts::ProductCosts(std::vector<Affine> layers)
    : layers_(std::move(layers)), fp8_(layers_), inputs_(layers_[0].weight.columns) {
  bool may_join = false;
  for (const auto& layer : layers_) {
    const auto& weight = layer.weight;
    columns_ += weight.rows;
    if (layer.lora_a.defined()) {
      adapted_.push_back(layer);
      rank_ += layer.lora_a.rows;
    }
    if (Fp8Costs::covers(layer)) {
      may_join = false;
      continue;
    }
    // Frozen weights lie apart from the others.
    if (may_join && !layer.bias.defined() &&
        matrices_.back().needs_gradient() == weight.needs_gradient()) {
      matrices_.back().rows += weight.rows;
    } else {
      matrices_.push_back(weight);
    }
    may_join = !layer.bias.defined() && std::fmod(weight.elements(), real(kAlignment)) == 0;
  }
}

Symbols ProductCosts::with_parameters(Symbols inputs) const {
  for (const auto& layer : layers_)
    inputs.insert(inputs.end(), {layer.weight, layer.bias, layer.lora_a, layer.lora_b});
  return inputs;
}

bool ProductCosts::reads_input() const {
  return std::ranges::any_of(layers_, [](const Affine& layer) {
    return layer.weight.needs_gradient() || layer.lora_a.needs_gradient();
  });
}

Symbol ProductCosts::make_inner(const Symbol& x) const {
  return adapted_.empty() ? Symbol() : x.with_columns(rank_);
}

void ProductCosts::multiply_rows(const Symbol& x) const {
  for (const auto& matrix : matrices_) x.tape->add(product_kernel(2 * x.rows * matrix.elements()));
}

void ProductCosts::multiply_by_a(const Symbol& like) const {
  if (adapted_.empty()) return;
  like.tape->add(thin_product(like, inputs_, rank_));
  if (adapted_.size() == 1) return;
  like.tape->borrow(rank_ * inputs_ * like.width);
  like.tape->add({.launches = 1});
}

void ProductCosts::multiply_by_b(const Symbol& like) const {
  if (adapted_.empty()) return;
  for (const auto& layer : adapted_)
    like.tape->add(thin_product(like, layer.lora_b.rows, layer.lora_b.columns));
  like.tape->add(dense_kernel(2 * like.rows * rank_ * like.width));
}

Symbol ProductCosts::forward(Symbol x) const {
  const auto in_fp8 = fp8_.cast_input(x);
  if (matrices_.empty() && adapted_.empty()) x = x.shape();
  auto y = x.with_columns(columns_);
  fp8_.forward(y);
  multiply_by_a(x);
  multiply_by_b(x);
  multiply_rows(x);
  return y;
}

Fp8Costs::Gradient ProductCosts::begin_backward(const Symbol& dy, bool needs_dx) const {
  return fp8_.cast_gradient(dy, needs_dx);
}

Symbol ProductCosts::inner_gradient(const Symbol& dy, bool needs_dx) const {
  if (!needs_dx && std::ranges::none_of(adapted_, &Symbol::needs_gradient, &Affine::lora_a))
    return {};
  multiply_by_b(dy);
  return make_inner(dy);
}

Symbol ProductCosts::input_gradient(const Symbol& dy, Fp8Costs::Gradient& in_fp8) const {
  auto dx = dy.with_columns(inputs_);
  fp8_.input_gradient(dx, in_fp8);
  multiply_by_a(dy);
  multiply_rows(dy);
  return dx;
}

void ProductCosts::parameter_gradients(const Symbol& dy) const {
  auto& tape = *dy.tape;
  for (const auto& matrix : matrices_) {
    if (!matrix.needs_gradient()) continue;
    tape.add(product_kernel(2 * dy.rows * matrix.elements()));
    write_matrix_gradient(matrix);
  }
  for (const auto& layer : layers_) {
    if (layer.bias.needs_gradient())
      tape.add({.traffic = dy.rows * layer.weight.rows * dy.width, .launches = 2});
  }
  adapter_gradients(dy);
}

void ProductCosts::parameter_gradients(const Symbol& dy, Symbol x,
                                       Fp8Costs::Gradient& in_fp8) const {
  parameter_gradients(dy);
  fp8_.weight_gradients(std::move(x), in_fp8);
}

// Several A matrices share one product, into fp32, and each takes its part of that.
void ProductCosts::adapter_gradients(const Symbol& dy) const {
  auto& tape = *dy.tape;
  Symbols trained;
  for (const auto& layer : adapted_) {
    if (layer.lora_a.needs_gradient()) trained.push_back(layer.lora_a);
    if (!layer.lora_b.needs_gradient()) continue;
    tape.add(thin_product(dy, layer.lora_b.rows, layer.lora_b.columns));
    write_matrix_gradient(layer.lora_b);
  }
  if (trained.size() == 1) {
    tape.add(thin_product(dy, inputs_, trained[0].rows));
    write_matrix_gradient(trained[0]);
  } else if (!trained.empty()) {
    tape.add(thin_product(dy, inputs_, rank_) + Work{.launches = real(std::ssize(trained))});
    tape.borrow(rank_ * inputs_ * (kFloat + (tape.is_half_on_cpu() ? dy.width : 0)));
  }
}

}  // namespace tandem::detail::cost
