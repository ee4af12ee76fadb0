#include "nn/fp8_products.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <utility>

#include "engine/fp8_weight.h"
#include "engine/weight_gradient.h"
#include "nn/gradient_amax.h"
#include "nn/matrix_run.h"
#include "nn/products.h"
#include "schedule/fp8_rule.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

void check_can_cast(const char* call, const at::Tensor& weight) {
  if (weight.scalar_type() != at::kBFloat16) {
    throw Error("[", call, "] a layer with fp8 set has a weight of ", weight.scalar_type(),
                "; FP8 is cast from bf16, so convert the layer to that, or unset fp8");
  }
  if (fp8_fit(std::array{weight.size(0)}, weight.size(1), 0) != Fp8Fit::kFits) {
    throw Error("[", call, "] a layer with fp8 set has a weight of ", weight.sizes(),
                "; both widths must be positive multiples of ", kFp8Multiple,
                ", so pad it, or unset fp8");
  }
  if (!kernels::has_fp8(weight.device())) {
    throw Error("[", call, "] a layer with fp8 set is on ", weight.device(),
                ", which cannot multiply in FP8; use a GPU of sm_89 or later, or unset fp8");
  }
}

/// Of two neighbours that both run in FP8.
bool share_a_scale(const at::Tensor& first, const at::Tensor& second) {
  return are_joined_in_fp8(first, second) || (!is_held_in_fp8(first) && !is_held_in_fp8(second));
}

/// A view if they follow each other in memory.
at::Tensor as_one_matrix(const Tensors& weights) {
  std::vector<MatrixRun> runs;
  std::int64_t row = 0;
  for (const auto& weight : weights) {
    extend_runs(runs, {weight, row});
    row += weight.size(0);
  }
  return runs.size() == 1 ? runs[0].matrix : at::cat(weights);
}

Fp8Matrix cast_one_way(const at::Tensor& x, const at::Tensor& amax, bool transposes) {
  const auto copies = kernels::table_for(x).to_fp8(x, amax, !transposes, transposes);
  return {transposes ? copies.transposed : copies.straight, copies.inverse_scale};
}

}  // namespace

std::vector<nn::Affine> with_fp8(const char* call, std::vector<nn::Affine> layers) {
  for (auto& layer : layers) {
    if (is_held_in_fp8(layer.weight)) {
      layer.fp8 = true;
    } else if (layer.fp8) {
      check_can_cast(call, layer.weight);
    }
  }
  return layers;
}

bool are_allowed_together(const at::Tensor& first, const at::Tensor& second) {
  const auto a = fp8_mark(first);
  const auto b = fp8_mark(second);
  return a && a.group == b.group && a.position + 1 == b.position;
}

at::Tensor make_amaxes(const std::vector<nn::Affine>& layers) {
  if (std::ranges::none_of(layers, &nn::Affine::fp8)) return {};
  return at::zeros({1 + std::ssize(layers)}, layers[0].weight.options().dtype(at::kFloat));
}

at::Tensor input_amax(const at::Tensor& amaxes) { return amaxes.defined() ? amaxes[0] : amaxes; }

Fp8Products::Fp8Products(const std::vector<nn::Affine>& layers, at::Tensor amaxes)
    : amaxes_(std::move(amaxes)) {
  std::int64_t column = 0;
  for (std::int64_t i = 0; i < std::ssize(layers); column += layers[i++].weight.size(0)) {
    const auto& layer = layers[i];
    if (!layer.fp8) continue;
    if (i == 0 || !layers[i - 1].fp8 || !share_a_scale(layers[i - 1].weight, layer.weight))
      groups_.push_back({.first_layer = i, .first_column = column});
    auto& group = groups_.back();
    group.weights.push_back(layer.weight);
    group.biases.push_back(layer.bias);
    group.columns += layer.weight.size(0);
  }
}

// Backward sums over the outputs, so it needs them transposed.
Fp8Matrix Fp8Products::weights_of(const Group& group, bool for_backward) const {
  const auto table = kernels::table_for(amaxes_.device(), at::kBFloat16);
  if (is_held_in_fp8(group.weights[0])) {
    const auto [values, scale] = fp8_weight(group.weights);
    return {for_backward ? table.transpose_fp8(values) : values, scale};
  }
  const auto matrix = as_one_matrix(group.weights);
  const auto amax = amaxes_[1 + group.first_layer];
  if (!for_backward) table.raise_amax(matrix, amax);
  return cast_one_way(matrix, amax, for_backward);
}

at::Tensor Fp8Products::bias_of(const Group& group) {
  auto biases = group.biases;
  if (biases.size() == 1 || std::ranges::none_of(biases, &at::Tensor::defined)) return biases[0];
  for (std::size_t i = 0; i < biases.size(); ++i) {
    const auto& weight = group.weights[i];
    if (!biases[i].defined()) biases[i] = at::zeros({weight.size(0)}, weight.options());
  }
  return at::cat(biases);
}

Fp8Matrix Fp8Products::cast_input(const at::Tensor& x) const {
  return empty() ? Fp8Matrix() : cast_one_way(as_rows(x), input_amax(amaxes_), false);
}

void Fp8Products::forward(const Fp8Matrix& x, const at::Tensor& y) const {
  for (const auto& group : groups_) {
    scaled_product(as_rows(y).narrow(1, group.first_column, group.columns), x,
                   weights_of(group, false), {.bias = bias_of(group), .fast_accumulation = true});
  }
}

void Fp8Products::cast_gradient(const at::Tensor& dy, bool needs_dx, std::vector<bool> wanted) {
  wanted_ = std::move(wanted);
  at::Tensor amax;
  for (auto& group : groups_) {
    const auto first = wanted_.begin() + group.first_layer;
    const bool is_trained = std::count(first, first + std::ssize(group.weights), true) > 0;
    if (!needs_dx && !is_trained) continue;
    if (!amax.defined()) amax = gradient_amax(dy);
    const auto part = as_rows(dy).narrow(1, group.first_column, group.columns);
    group.dy = kernels::table_for(dy).to_fp8(part, amax, needs_dx, is_trained);
  }
}

void Fp8Products::input_gradient(const at::Tensor& dx) {
  for (auto& group : groups_) {
    scaled_product(as_rows(dx), {std::exchange(group.dy.straight, {}), group.dy.inverse_scale},
                   weights_of(group, true), {.adds = &group != groups_.data()});
  }
}

Tensors Fp8Products::weight_gradients(at::Tensor x) {
  Tensors gradients(wanted_.size());
  Fp8Matrix inputs;
  for (auto& group : groups_) {
    const auto dy = std::exchange(group.dy, {});
    if (!dy.transposed.defined()) continue;
    if (x.defined())
      inputs = cast_one_way(as_rows(std::exchange(x, {})), input_amax(amaxes_), true);
    std::vector<MatrixRun> places;
    std::int64_t column = 0;
    auto layer = group.first_layer;
    for (const auto& weight : group.weights) {
      if (wanted_[layer]) {
        const WeightGradient gradient(weight);
        extend_runs(places, {.matrix = gradient.place, .column = column, .adds = gradient.adds});
        gradients[layer] = gradient.for_autograd();  // the place itself, filled below
      }
      column += weight.size(0);
      ++layer;
    }
    for (const auto& run : places) {
      scaled_product(run.matrix,
                     {dy.transposed.narrow(0, run.column, run.matrix.size(0)), dy.inverse_scale},
                     inputs, {.adds = run.adds});
    }
  }
  return gradients;
}

}  // namespace tandem::detail
