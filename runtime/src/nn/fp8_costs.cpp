#include "nn/fp8_costs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "schedule/fp8_rule.h"

namespace tandem::detail::cost {
namespace {

constexpr double kFp8 = 1;

void amax_pass(const Symbol& x) { x.tape->add(dense_kernel(x.bytes())); }

/// The straight copy and the transposed one, where they are asked for.
std::array<Symbol, 2> fp8_copies(const Symbol& x, bool straight, bool transposed) {
  auto& tape = *x.tape;
  std::array<Symbol, 2> copies = {
      straight ? x.with_width(kFp8) : Symbol(),
      transposed
          ? tape.tensor(x.columns, real(padded_for_fp8(std::llround(std::ceil(x.rows)))), kFp8)
          : Symbol()};
  tape.add(dense_kernel(x.bytes() + copies[0].bytes() + copies[1].bytes()));
  // libtorch widens, scales, clamps and rounds in a pass each.
  if (tape.job().libtorch_kernels && x.width > kFp8)
    tape.add(dense_kernel(2 * x.elements() * kFloat) * 4);
  return copies;
}

/// `scaled_product` into `to`, with sums of `depth` terms. `adds` also stands for rows that lie
/// apart, which take the same temporary.
void scaled_product_costs(const Symbol& to, double depth, bool adds) {
  auto& tape = *to.tape;
  const auto temporary = adds ? to.like() : Symbol();
  tape.add({.launches = product_kernel(0).launches, .fp8_flops = 2 * depth * to.elements()});
  if (adds) tape.add(dense_kernel(3 * to.bytes()));
  if (tape.is_cuda()) return;
  // The CPU transposes the second operand, widens and scales each, multiplies in fp32, and rounds.
  const double a = to.rows * depth * kFloat;
  const double b = to.columns * depth * kFloat;
  const double result = (to.elements() * kFloat) + (to.width < kFloat ? to.bytes() : 0);
  tape.borrow((b / kFloat) + std::max({2 * a, a + (2 * b), a + b + result}));
  tape.add({.traffic = (3 * (a + b)) + (2 * result)});
}

}  // namespace

bool Fp8Costs::covers(const Affine& layer) { return layer.weight.tape->is_in_fp8(layer.weight); }

// A model's layers that read one input are taken to have been allowed together.
Fp8Costs::Fp8Costs(const std::vector<Affine>& layers) {
  bool follows_fp8 = false;
  for (const auto& layer : layers) {
    const auto& weight = layer.weight;
    const bool joins = std::exchange(follows_fp8, covers(layer));
    if (!follows_fp8) continue;
    if (joins && groups_.back().matrix.needs_gradient() == weight.needs_gradient()) {
      groups_.back().matrix.rows += weight.rows;
    } else {
      groups_.push_back({weight});
    }
    auto& group = groups_.back();
    ++group.layers;
    group.has_bias = group.has_bias || layer.bias.defined();
  }
}

Symbol Fp8Costs::cast_input(const Symbol& x) const {
  if (empty()) return {};
  x.tape->add({.launches = 1});  // the amaxes start as zeros
  if (!x.has_amax) amax_pass(x);
  return fp8_copies(x, true, false)[0];
}

void Fp8Costs::forward(const Symbol& y) const {
  for (const auto& group : groups_) {
    const auto& matrix = group.matrix;
    if (group.has_bias) y.tape->add({.launches = group.layers > 1 ? 2.0 : 1.0});  // join, copy
    auto part = y.shape();
    part.columns = matrix.rows;
    scaled_product_costs(part, matrix.columns, part.columns < y.columns);
  }
}

Fp8Costs::Gradient Fp8Costs::cast_gradient(const Symbol& dy, bool needs_dx) const {
  Gradient gradient{Symbols(groups_.size()), Symbols(groups_.size())};
  bool has_begun = false;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const bool is_trained = groups_[i].matrix.needs_gradient();
    if (!needs_dx && !is_trained) continue;
    if (!std::exchange(has_begun, true)) {
      dy.tape->add({.launches = 1});  // the amax starts as zero, here or in the node that sent it
      if (!dy.has_amax) amax_pass(dy);
    }
    auto part = dy.shape();
    part.columns = groups_[i].matrix.rows;
    const auto copies = fp8_copies(part, needs_dx, is_trained);
    gradient.straight[i] = copies[0];
    gradient.transposed[i] = copies[1];
  }
  return gradient;
}

void Fp8Costs::input_gradient(const Symbol& dx, Gradient& dy) const {
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    auto matrix = groups_[i].matrix;
    matrix.width = kFp8;
    const auto transposed = fp8_copies(matrix, false, true)[1];
    scaled_product_costs(dx, matrix.rows, i > 0);
    dy.straight[i] = {};
  }
}

void Fp8Costs::weight_gradients(Symbol x, Gradient& dy) const {
  Symbol inputs;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    auto place = groups_[i].matrix;
    if (!place.needs_gradient()) continue;
    if (!inputs.defined()) inputs = fp8_copies(std::exchange(x, {}), false, true)[1];
    const bool adds = place.tape->write_gradient(place);
    place.width = kFloat;
    scaled_product_costs(place, inputs.columns, adds);
    dy.transposed[i] = {};
  }
}

}  // namespace tandem::detail::cost
