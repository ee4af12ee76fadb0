// The fused layers as libtorch's modules.
#include <ATen/ATen.h>

#include <memory>
#include <optional>

#include "nn/adapters.h"
#include "nn/fp8_products.h"
#include "tandem/fp8.h"
#include "tandem/freeze.h"
#include "tandem/lora.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

template <typename Impl, typename Stock>
std::shared_ptr<Impl> as_fused(const Impl& original, const std::optional<at::Device>& device) {
  auto copy = std::make_shared<Impl>(original);
  static_cast<Stock&>(*copy) = dynamic_cast<Stock&>(*original.Stock::clone(device));
  return copy;
}

}  // namespace

LinearImpl::LinearImpl(const torch::nn::LinearOptions& linear_options)
    : torch::nn::LinearImpl(linear_options) {
  allow_fp8({weight});
}

std::shared_ptr<torch::nn::Module> LinearImpl::clone(
    const std::optional<at::Device>& device) const {
  // libtorch clones only what a module's `reset` makes.
  const bool has_adapter = named_children().contains("lora_A");
  LinearImpl bare(*this);
  if (has_adapter) {
    for (const auto* child : {"lora_A", "lora_B"}) bare.unregister_module(child);
  }
  auto copy = as_fused<LinearImpl, torch::nn::LinearImpl>(bare, device);
  if (allows_fp8(weight)) allow_fp8({copy->weight});
  if (!has_adapter) return copy;
  freeze(*copy);
  auto layer = with_adapter({weight});
  layer.weight = copy->weight;
  for (auto* matrix : {&layer.lora_a, &layer.lora_b})
    *matrix = matrix->detach().to(copy->weight.options(), /*non_blocking=*/false, /*copy=*/true);
  detail::register_adapter(*copy, layer);
  return copy;
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& ids) {
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse())
    return torch::nn::EmbeddingImpl::forward(ids);
  return nn::embedding(weight, ids, options.padding_idx().value_or(-1));
}

std::shared_ptr<torch::nn::Module> EmbeddingImpl::clone(
    const std::optional<at::Device>& device) const {
  return as_fused<EmbeddingImpl, torch::nn::EmbeddingImpl>(*this, device);
}

RMSNormImpl::RMSNormImpl(std::int64_t width, double eps) : width_(width), eps_(eps) {
  RMSNormImpl::reset();
}

void RMSNormImpl::reset() { weight = register_parameter("weight", at::ones({width_})); }

SwiGLUImpl::SwiGLUImpl(std::int64_t width, std::int64_t inner_width, bool has_bias)
    : width_(width), inner_width_(inner_width), has_bias_(has_bias) {
  SwiGLUImpl::reset();
}

void SwiGLUImpl::reset() {
  const auto make = [this](const char* name, std::int64_t in, std::int64_t out) {
    return register_module(name, Linear(torch::nn::LinearOptions(in, out).bias(has_bias_)));
  };
  gate_proj = make("gate_proj", width_, inner_width_);
  up_proj = make("up_proj", width_, inner_width_);
  down_proj = make("down_proj", inner_width_, width_);
  allow_fp8({gate_proj->weight, up_proj->weight});
}

std::shared_ptr<torch::nn::Module> SwiGLUImpl::clone(
    const std::optional<at::Device>& device) const {
  auto copy = std::dynamic_pointer_cast<SwiGLUImpl>(Cloneable::clone(device));
  // Each layer's clone has marked its weight alone.
  if (detail::are_allowed_together(gate_proj->weight, up_proj->weight))
    allow_fp8({copy->gate_proj->weight, copy->up_proj->weight});
  return copy;
}

at::Tensor SwiGLUImpl::forward(const at::Tensor& x) {
  const auto both =
      joined_linear(x, {{gate_proj->weight, gate_proj->bias}, {up_proj->weight, up_proj->bias}});
  return swiglu_linear(both, down_proj->weight, down_proj->bias);
}

}  // namespace tandem::nn
