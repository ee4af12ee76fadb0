#include "nn/products.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/weight_gradient.h"
#include "nn/tiles.h"
#include "tandem/error.h"
#include "tandem/log.h"
#include "tandem/lora.h"

namespace tandem::detail {
namespace {

void widening_product(at::Tensor& to, const at::Tensor& a, const at::Tensor& b, bool adds) {
  adds ? at::addmm_out(to, to, a, b, at::kFloat) : at::mm_out(to, a, b, at::kFloat);
}

// Whether cuBLAS can write an fp32 result from half precision depends on the GPU and on libtorch's
// version.
bool tries_widening(const at::TensorOptions& half, bool adds) {
  try {
    const auto ones = at::ones({16, 16}, half);
    auto to = at::full({16, 16}, 1.0 / 1024, half.dtype(at::kFloat));
    widening_product(to, ones.t(), ones, adds);
    return to.eq(adds ? 16 + (1.0 / 1024) : 16).all().item<bool>();
  } catch (const c10::Error&) {
    return false;
  }
}

bool widens(const at::Tensor& half, bool adds) {
  thread_local std::optional<bool> known[2][2];
  if (!half.is_cuda()) return false;
  auto& answer = known[half.scalar_type() == at::kHalf ? 1 : 0][adds ? 1 : 0];
  if (answer) return *answer;
  answer = tries_widening(half.options(), adds);
  if (!*answer)
    log::info(
        "[nn] this GPU and libtorch cannot multiply half precision into fp32, so weights' "
        "gradients take a temporary");
  return *answer;
}

bool takes_tiles(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b) {
  return tiles::are_faster() && tiles::suit(to, a, b);
}

std::vector<std::int64_t> with_columns(const at::Tensor& like, std::int64_t columns) {
  auto sizes = like.sizes().vec();
  sizes.back() = columns;
  return sizes;
}

void check_adapter(const char* call, const nn::Affine& layer) {
  const auto& a = layer.lora_a;
  const auto& b = layer.lora_b;
  if (!a.defined() && !b.defined()) return;
  if (!a.defined() || !b.defined())
    throw Error("[", call, "] only one of lora_a and lora_b is defined; set both or none");
  if (a.dim() != 2 || a.size(1) != layer.weight.size(1) ||
      b.sizes() != at::IntArrayRef{layer.weight.size(0), a.size(0)}) {
    throw Error("[", call, "] an adapter is ", a.sizes(), " and ", b.sizes(),
                "; it must be [rank, ", layer.weight.size(1), "] and [", layer.weight.size(0),
                ", rank]");
  }
  if (!std::isfinite(layer.lora_scale))
    throw Error("[", call, "] lora_scale is ", layer.lora_scale, "; use a finite number");
}

}  // namespace

at::Tensor as_rows(const at::Tensor& x) {
  return x.reshape({c10::multiply_integers(x.sizes().slice(0, x.dim() - 1)), x.size(-1)});
}

void multiply_into(at::Tensor to, const at::Tensor& a, const at::Tensor& b, bool adds) {
  if (takes_tiles(to, a, b)) {
    tiles::multiply(to, a, b, adds);
  } else if (to.dtype() == a.dtype()) {
    adds ? to.addmm_(a, b) : at::mm_out(to, a, b);
  } else if (to.scalar_type() == at::kFloat && a.numel() > 0 && widens(a, adds)) {
    widening_product(to, a, b, adds);
  } else {
    adds ? to.add_(a.mm(b)) : to.copy_(a.mm(b));
  }
}

std::vector<nn::Affine> checked_layers(const char* call, std::vector<nn::Affine> layers,
                                       std::int64_t width) {
  if (layers.empty()) throw Error("[", call, "] there are no layers");
  for (auto& layer : layers) {
    layer = nn::with_adapter(std::move(layer));
    const auto& weight = layer.weight;
    const auto& bias = layer.bias;
    if (!weight.defined()) throw Error("[", call, "] a weight is undefined");
    if (weight.dim() != 2 || weight.size(1) != width) {
      throw Error("[", call, "] a weight is ", weight.sizes(), "; it must be [outputs, ", width,
                  "] for this input");
    }
    if (bias.defined() && bias.sizes() != at::IntArrayRef{weight.size(0)})
      throw Error("[", call, "] a bias is ", bias.sizes(), "; it must be [", weight.size(0), "]");
    check_adapter(call, layer);
  }
  return layers;
}

at::Tensor plain_linear(const at::Tensor& x, const nn::Affine& layer) {
  if (layer.fp8) {
    throw Error("[linear] a layer in FP8 got an input of ", x.scalar_type(), " on ", x.device(),
                ". It takes only dense bf16 tensors on its weight's device, outside autocast; "
                "convert them and turn autocast off, or keep the layer in bf16 (unset Affine::fp8, "
                "or call forbid_fp8 before sharding)");
  }
  auto y = at::linear(x, layer.weight, layer.bias);
  if (!layer.lora_a.defined()) return y;
  return y + at::linear(at::linear(x, layer.lora_a) * layer.lora_scale, layer.lora_b);
}

Products::Products(std::vector<nn::Affine> layers, at::Tensor amaxes)
    : layers_(std::move(layers)), adapters_(layers_), fp8_(layers_, std::move(amaxes)) {
  for (const auto& layer : layers_) {
    if (!layer.fp8) extend_runs(runs_, {layer.weight, columns_, layer.bias});
    columns_ += layer.weight.size(0);
  }
}

at::Tensor Products::forward(at::Tensor x, const at::Tensor& inner) const {
  const auto sizes = with_columns(x, columns_);
  const auto options = x.options();
  const auto in_fp8 = fp8_.cast_input(x);
  const auto rows = runs_.empty() && adapters_.empty() ? at::Tensor() : as_rows(x);
  x.reset();
  auto y = at::empty(sizes, options);
  fp8_.forward(in_fp8, y);
  // A thin product costs what moving its result does, while a wide one hides the reading of that.
  // So the adapters write first where they can, and the weights add.
  const bool adapters_lead = adapters_.cover_all() && fp8_.empty() &&
                             std::ranges::none_of(runs_, &at::Tensor::defined, &MatrixRun::bias);
  if (adapters_lead) adapters_.forward(rows, inner, as_rows(y), false);
  for (const auto& run : runs_) {
    auto part = as_rows(y).narrow(1, run.column, run.matrix.size(0));
    const auto matrix = run.matrix.t();
    if (!run.bias.defined()) {
      multiply_into(part, rows, matrix, adapters_lead);
    } else if (takes_tiles(part, rows, matrix)) {
      tiles::multiply(part.copy_(run.bias), rows, matrix, true);
    } else {
      at::addmm_out(part, run.bias, rows, matrix);
    }
  }
  if (!adapters_lead) adapters_.forward(rows, inner, as_rows(y), true);
  return y;
}

void Products::begin_backward(const at::Tensor& dy, bool needs_dx, const std::vector<bool>& needed,
                              std::size_t first) {
  needed_.assign(needed.begin() + static_cast<std::ptrdiff_t>(first), needed.end());
  fp8_.cast_gradient(dy, needs_dx, wanted(kLayerWeight));
}

std::vector<bool> Products::wanted(LayerTensor tensor) const {
  std::vector<bool> all(layers_.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = needed_[(i * kLayerTensors) + tensor];
  return all;
}

at::Tensor Products::input_gradient(const at::Tensor& dy, const at::Tensor& d_inner) {
  auto dx = at::empty(with_columns(dy, layers_[0].weight.size(1)), dy.options());
  const auto rows = as_rows(dy);
  fp8_.input_gradient(dx);  // first, since it adds only through a temporary
  bool adds = !fp8_.empty();
  if (!adapters_.empty()) adapters_.input_gradient(d_inner, as_rows(dx), std::exchange(adds, true));
  for (const auto& run : runs_) {
    multiply_into(as_rows(dx), rows.narrow(1, run.column, run.matrix.size(0)), run.matrix,
                  std::exchange(adds, true));
  }
  return dx;
}

Tensors Products::gradients(at::Tensor x, const at::Tensor& inner, const at::Tensor& dy,
                            const at::Tensor& d_inner) {
  const auto rows = as_rows(dy);
  Tensors gradients(layers_.size() * kLayerTensors);
  std::vector<MatrixRun> places;
  std::int64_t column = 0;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const auto& weight = layers_[i].weight;
    const auto own = i * kLayerTensors;
    if (needed_[own + kLayerWeight] && !layers_[i].fp8) {
      const WeightGradient gradient(weight);
      extend_runs(places, {.matrix = gradient.place, .column = column, .adds = gradient.adds});
      gradients[own + kLayerWeight] = gradient.for_autograd();  // the place itself, filled below
    }
    if (needed_[own + kLayerBias])
      gradients[own + kLayerBias] = rows.narrow(1, column, weight.size(0)).sum(0);
    column += weight.size(0);
  }
  const auto wants_a = wanted(kLayerA);
  if (!places.empty() || std::ranges::count(wants_a, true) > 0) x = as_rows(x);
  for (const auto& run : places)
    multiply_into(run.matrix, rows.narrow(1, run.column, run.matrix.size(0)).t(), x, run.adds);
  const auto of_b = adapters_.b_gradients(inner, rows, wanted(kLayerB));
  const auto of_a = adapters_.a_gradients(x, d_inner, wants_a);
  const auto in_fp8 = fp8_.weight_gradients(std::move(x));
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].fp8) gradients[(i * kLayerTensors) + kLayerWeight] = in_fp8[i];
    gradients[(i * kLayerTensors) + kLayerA] = of_a[i];
    gradients[(i * kLayerTensors) + kLayerB] = of_b[i];
  }
  return gradients;
}

}  // namespace tandem::detail
