#include "nn/products.h"

#include <ATen/ATen.h>

#include <utility>

#include "engine/weight_gradient.h"
#include "nn/tiles.h"
#include "tandem/error.h"
#include "tandem/log.h"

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

at::Tensor with_columns(const at::Tensor& like, std::int64_t columns) {
  auto sizes = like.sizes().vec();
  sizes.back() = columns;
  return at::empty(sizes, like.options());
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

void check_layers(const char* call, const std::vector<nn::Affine>& layers, std::int64_t width) {
  if (layers.empty()) throw Error("[", call, "] there are no layers");
  for (const auto& [weight, bias] : layers) {
    if (!weight.defined()) throw Error("[", call, "] a weight is undefined");
    if (weight.dim() != 2 || weight.size(1) != width) {
      throw Error("[", call, "] a weight is ", weight.sizes(), "; it must be [outputs, ", width,
                  "] for this input");
    }
    if (bias.defined() && bias.sizes() != at::IntArrayRef{weight.size(0)})
      throw Error("[", call, "] a bias is ", bias.sizes(), "; it must be [", weight.size(0), "]");
  }
}

Products::Products(std::vector<nn::Affine> layers) : layers_(std::move(layers)) {
  for (const auto& [weight, bias] : layers_) {
    extend(runs_, {weight, columns_, bias});
    columns_ += weight.size(0);
  }
}

void Products::extend(std::vector<Run>& runs, Run next) {
  const auto continues = [&](const Run& last) {
    const auto& a = last.matrix;
    const auto& b = next.matrix;
    return !last.bias.defined() && !next.bias.defined() && last.adds == next.adds &&
           last.column + a.size(0) == next.column && a.is_contiguous() && b.is_contiguous() &&
           a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl() &&
           a.storage_offset() + a.numel() == b.storage_offset();
  };
  if (runs.empty() || !continues(runs.back())) return runs.push_back(std::move(next));
  auto& matrix = runs.back().matrix;
  matrix = matrix.as_strided({matrix.size(0) + next.matrix.size(0), matrix.size(1)},
                             {matrix.size(1), 1});
}

at::Tensor Products::forward(const at::Tensor& x) const {
  auto y = with_columns(x, columns_);
  const auto rows = as_rows(x);
  for (const auto& run : runs_) {
    auto part = as_rows(y).narrow(1, run.column, run.matrix.size(0));
    const auto matrix = run.matrix.t();
    if (!run.bias.defined()) {
      multiply_into(part, rows, matrix, false);
    } else if (takes_tiles(part, rows, matrix)) {
      tiles::multiply(part.copy_(run.bias), rows, matrix, true);
    } else {
      at::addmm_out(part, run.bias, rows, matrix);
    }
  }
  return y;
}

at::Tensor Products::input_gradient(const at::Tensor& dy) const {
  auto dx = with_columns(dy, runs_.front().matrix.size(1));
  const auto rows = as_rows(dy);
  for (const auto& run : runs_) {
    multiply_into(as_rows(dx), rows.narrow(1, run.column, run.matrix.size(0)), run.matrix,
                  &run != runs_.data());
  }
  return dx;
}

Tensors Products::gradients(const at::Tensor& x, const at::Tensor& dy,
                            const std::vector<bool>& needed, std::size_t first) const {
  const auto rows = as_rows(dy);
  Tensors gradients;
  std::vector<Run> places;
  std::int64_t column = 0;
  for (const auto& [weight, bias] : layers_) {
    auto& of_weight = gradients.emplace_back();
    if (needed[first++]) {
      const WeightGradient gradient(weight);
      extend(places, {.matrix = gradient.place, .column = column, .adds = gradient.adds});
      of_weight = gradient.for_autograd();  // the place itself, which is filled below
    }
    gradients.push_back(needed[first++] ? rows.narrow(1, column, weight.size(0)).sum(0)
                                        : at::Tensor());
    column += weight.size(0);
  }
  const auto inputs = places.empty() ? x : as_rows(x);
  for (const auto& run : places)
    multiply_into(run.matrix, rows.narrow(1, run.column, run.matrix.size(0)).t(), inputs, run.adds);
  return gradients;
}

}  // namespace tandem::detail
