#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/types.h>

#include <string>
#include <vector>

#include "nn/products.h"
#include "tandem/models/decoder_config.h"

// The matrix products of a Llama's step, with nothing between them: the least that it can cost.
namespace step_parts {

struct Product {
  at::Tensor result;
  at::Tensor left;
  at::Tensor right;
};

/// Forward, and both gradients. Attention counts the half of its scores that is not masked.
/// oneDNN's call would copy a transposed left operand, so for `onednn` that is done here, untimed.
inline std::vector<Product> products_of_step(const tandem::models::DecoderConfig& config,
                                             std::int64_t sequences, std::int64_t length,
                                             bool onednn) {
  std::vector<Product> products;
  // Each layer has its own weights and gradients. Activations are shared, and so stay in the cache.
  const auto add = [&](const at::Tensor& x, at::IntArrayRef shape, std::int64_t count) {
    const auto y = at::matmul(x, at::ones(shape).mT());
    const auto transposed = onednn && y.dim() == 2 ? y.mT().contiguous() : y.mT();
    const auto dx = at::empty_like(x);
    for (std::int64_t i = 0; i < count; ++i) {
      const auto weight = at::randn(shape);
      products.push_back({y, x, weight.mT()});
      products.push_back({dx, y, weight});
      products.push_back({at::empty(shape), transposed, x});
    }
  };
  const auto linear = [&](std::int64_t in, std::int64_t out, std::int64_t count) {
    add(at::randn({sequences * length, in}), {out, in}, count);
  };
  const auto layers = config.num_hidden_layers;
  const auto queries = config.num_attention_heads * config.head_dim;
  linear(config.hidden_size, queries + (2 * config.num_key_value_heads * config.head_dim), layers);
  linear(queries, config.hidden_size, layers);
  linear(config.hidden_size, 2 * config.intermediate_size, layers);
  linear(config.intermediate_size, config.hidden_size, layers);
  linear(config.hidden_size, config.vocab_size, 1);
  const auto heads = sequences * config.num_attention_heads;
  add(at::randn({heads, length, config.head_dim}), {heads, (length + 1) / 2, config.head_dim},
      2 * layers);
  return products;
}

/// Ones that are large enough for the processor's best rate.
inline std::vector<Product> large_products() {
  const auto square = [] { return at::randn({2048, 2048}); };
  return std::vector<Product>(2, {square(), square(), square()});
}

/// Returns the operations that it took. `library` is "tandem" for the fast layers' choice, "blas"
/// for libtorch's, or "onednn" for that library's whole products. Attention's always go to the
/// BLAS.
inline double multiply(std::vector<Product> products, const std::string& library) {
  double flops = 0;
  for (auto& [result, left, right] : products) {
    flops += 2 * static_cast<double>(result.numel() * left.size(-1));
    if (result.dim() != 2) {
      at::bmm_out(result, left, right);
    } else if (library == "tandem") {
      tandem::detail::multiply_into(result, left, right, false);
    } else if (library == "blas") {
      at::mm_out(result, left, right);
    } else {
      std::vector<c10::IValue> stack = {
          left, right.t(), c10::IValue(), "none", c10::List<std::optional<at::Scalar>>(), ""};
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("mkldnn::_linear_pointwise", "")
          .callBoxed(stack);
    }
  }
  return flops;
}

}  // namespace step_parts
