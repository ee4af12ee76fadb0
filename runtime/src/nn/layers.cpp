#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/weight_gradient.h"
#include "kernels/choice.h"
#include "kernels/table.h"
#include "nn/node.h"
#include "nn/products.h"
#include "tandem/error.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

using detail::as_one_node;
using detail::needs_plain_operations;
using detail::Tensors;
using detail::kernels::table_for;

/// The gradients of a prologue's inputs, and its result if that was to be recomputed.
struct PrologueGradients {
  Tensors of_inputs;
  at::Tensor result;
};

/// The arguments of a prologue's backward.
struct BackwardRequest {
  const Tensors& saved;
  const std::vector<bool>& needed;
  /// With `recomputes` it may be overwritten.
  at::Tensor dy;
  bool recomputes = false;
  /// Of the residual stream, if the node has that for an output.
  at::Tensor d_stream;
};

/// An operation before a matrix product, whose result is cheaper to recompute than to save.
struct Prologue {
  Tensors inputs;
  std::function<at::Tensor(const Tensors& inputs)> forward;
  std::function<PrologueGradients(const BackwardRequest&)> backward;
  /// Whether its own gradients depend on the inputs.
  bool needs_inputs = true;
};

std::int64_t width_of(const char* call, const at::Tensor& x) {
  if (!x.defined() || x.dim() == 0) throw Error("[", call, "] the input needs a last dimension");
  return x.size(-1);
}

Prologue identity_prologue(const at::Tensor& x) {
  return {{x},
          [](const Tensors& in) { return in[0]; },
          [](const BackwardRequest& request) {
            return PrologueGradients{{request.dy}, request.saved[0]};
          },
          false};
}

Prologue norm_prologue(const char* call, const at::Tensor& x, const at::Tensor& gain, double eps) {
  if (const auto width = width_of(call, x); gain.sizes() != at::IntArrayRef{width})
    throw Error("[", call, "] the gain is ", gain.sizes(), "; it must be [", width, "]");
  const auto backward = [eps](const BackwardRequest& request) {
    const auto& in = request.saved;
    std::optional<detail::WeightGradient> of_gain;
    detail::kernels::Destination destination;
    if (request.needed[1]) {
      const auto& gradient = of_gain.emplace(in[1], true);
      destination = {gradient.place, gradient.adds};
    }
    const auto [dx, y] = table_for(in[0]).norm_backward(
        {in[0], in[1], eps}, request.dy, request.d_stream, destination, request.recomputes);
    return PrologueGradients{{dx, of_gain ? of_gain->for_autograd() : at::Tensor()}, y};
  };
  return {{x, gain},
          [eps](const Tensors& in) { return table_for(in[0]).norm({in[0], in[1], eps}, {}, {}); },
          backward};
}

Prologue swiglu_prologue(const char* call, const at::Tensor& x) {
  if (width_of(call, x) % 2 != 0)
    throw Error("[", call, "] the input is ", x.sizes(), "; its last dimension must be even");
  return {{x},
          [](const Tensors& in) { return table_for(in[0]).swiglu(in[0]); },
          [](const BackwardRequest& request) {
            const auto& both = request.saved[0];
            const auto [dx, y] =
                table_for(both).swiglu_backward(both, request.dy, request.recomputes);
            return PrologueGradients{{dx}, y};
          }};
}

at::Tensor as_own_node(const char* call, const Prologue& prologue) {
  return as_one_node(
      call, prologue.inputs, prologue.inputs,
      [&] { return Tensors{prologue.forward(prologue.inputs)}; },
      [backward = prologue.backward](const Tensors& saved, const Tensors& gradients,
                                     const std::vector<bool>& needed) {
        return backward({saved, needed, gradients[0]}).of_inputs;
      })[0];
}

Tensors with_layers(Tensors inputs, const std::vector<Affine>& layers) {
  for (const auto& [weight, bias] : layers) inputs.insert(inputs.end(), {weight, bias});
  return inputs;
}

/// Backward through a prologue and the layers after it. Its `count` inputs come first among
/// the saved tensors, and the request's `dy` is the layers'.
Tensors project_backward(const Prologue& prologue, std::size_t count, BackwardRequest request) {
  const auto& saved = request.saved;
  const auto& needed = request.needed;
  std::vector<Affine> layers;
  for (auto i = count; i < saved.size(); i += 2) {
    layers.push_back({saved[i], saved[i + 1]});
    request.recomputes = request.recomputes || needed[i];
  }
  const detail::Products products(std::move(layers));
  const auto dy = request.dy.contiguous();
  PrologueGradients gradients{Tensors(count)};
  if (needed[0] || needed[count - 1]) {
    request.dy = products.input_gradient(dy);
    gradients = prologue.backward(request);
    request.dy.reset();
  } else if (request.recomputes) {
    gradients.result = prologue.forward(saved);
  }
  for (auto& each : products.gradients(gradients.result, dy, needed, count))
    gradients.of_inputs.push_back(std::move(each));
  return gradients.of_inputs;
}

at::Tensor project(const char* call, Prologue prologue, const std::vector<Affine>& layers) {
  const auto own = std::exchange(prologue.inputs, {});
  const auto inputs = with_layers(own, layers);
  const auto backward = [prologue, count = own.size()](const Tensors& saved,
                                                       const Tensors& gradients,
                                                       const std::vector<bool>& needed) {
    return project_backward(prologue, count, {saved, needed, gradients[0]});
  };
  const bool saves_own =
      prologue.needs_inputs ||
      std::ranges::any_of(layers, [](const Affine& layer) { return layer.weight.requires_grad(); });
  return as_one_node(
      call, inputs, saves_own ? inputs : with_layers(Tensors(own.size()), layers),
      [&] { return Tensors{detail::Products(layers).forward(prologue.forward(own))}; },
      backward)[0];
}

void check_tables(const char* call, const at::Tensor& cos, const at::Tensor& sin,
                  std::int64_t length, std::int64_t size) {
  if (size % 2 != 0 || size == 0 || cos.sizes() != at::IntArrayRef{length, size} ||
      sin.sizes() != cos.sizes()) {
    throw Error("[", call, "] the tables are ", cos.sizes(), " and ", sin.sizes(),
                "; both must be [", length, ", head size], and that even");
  }
}

bool needs_plain_rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (!cos.requires_grad() && !sin.requires_grad()) return needs_plain_operations({x, cos, sin});
  detail::kernels::note_fallback(x.device(), "the rotary tables require a gradient");
  return true;
}

/// The heads of the query, the key and the value, each as [batch, heads, length, size].
Tensors split_heads(const at::Tensor& joined, std::int64_t size, std::int64_t key_heads) {
  const auto heads = joined.size(2) / size;
  return joined.unflatten(2, {heads, size})
      .transpose(1, 2)
      .split_with_sizes({heads - (2 * key_heads), key_heads, key_heads}, 1);
}

template <typename Impl, typename Stock>
std::shared_ptr<torch::nn::Module> as_fused(const Impl& original,
                                            const std::optional<at::Device>& device) {
  auto copy = std::make_shared<Impl>(original);
  static_cast<Stock&>(*copy) = dynamic_cast<Stock&>(*original.Stock::clone(device));
  return copy;
}

}  // namespace

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  detail::check_layers("linear", {{weight, bias}}, width_of("linear", x));
  if (needs_plain_operations({x, weight, bias})) return at::linear(x, weight, bias);
  return project("linear", identity_prologue(x), {{weight, bias}});
}

at::Tensor joined_linear(const at::Tensor& x, const std::vector<Affine>& layers) {
  detail::check_layers("joined_linear", layers, width_of("joined_linear", x));
  if (!needs_plain_operations(with_layers({x}, layers)))
    return project("joined_linear", identity_prologue(x), layers);
  Tensors results;
  for (const auto& [weight, bias] : layers) results.push_back(at::linear(x, weight, bias));
  return at::cat(results, -1);
}

at::Tensor embedding(const at::Tensor& weight, const at::Tensor& ids, std::int64_t padding_idx) {
  if (needs_plain_operations({weight})) return at::embedding(weight, ids, padding_idx);
  const auto backward = [padding_idx](const Tensors& saved, const Tensors& gradients, const auto&) {
    detail::WeightGradient gradient(saved[0], true);
    const auto rows = saved[1].flatten().to(at::kLong);
    auto dy = detail::as_rows(gradients[0]).type_as(gradient.place);
    if (padding_idx >= 0) dy = dy.masked_fill((rows == padding_idx).unsqueeze(1), 0);
    if (!gradient.adds) gradient.place.zero_();
    // On each device, the one that adds in a fixed order.
    if (dy.is_cpu()) {
      gradient.place.index_add_(0, rows, dy);
    } else {
      at::_index_put_impl_(gradient.place, c10::List<std::optional<at::Tensor>>({rows}), dy,
                           /*accumulate=*/true, /*unsafe=*/true);
    }
    return Tensors{gradient.for_autograd()};
  };
  return as_one_node(
      "embedding", {weight}, {weight, ids},
      [&] { return Tensors{at::embedding(weight, ids).variable_data()}; }, backward)[0];
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& gain, double eps) {
  const auto prologue = norm_prologue("rms_norm", x, gain, eps);
  if (needs_plain_operations(prologue.inputs)) return at::rms_norm(x, {x.size(-1)}, gain, eps);
  return as_own_node("rms_norm", prologue);
}

at::Tensor norm_linear(const at::Tensor& x, const at::Tensor& gain, double eps,
                       const std::vector<Affine>& layers) {
  auto prologue = norm_prologue("norm_linear", x, gain, eps);
  detail::check_layers("norm_linear", layers, x.size(-1));
  if (needs_plain_operations(with_layers(prologue.inputs, layers)))
    return joined_linear(rms_norm(x, gain, eps), layers);
  return project("norm_linear", std::move(prologue), layers);
}

std::array<at::Tensor, 2> add_norm_linear(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& gain, double eps,
                                          const std::vector<Affine>& layers) {
  auto prologue = norm_prologue("add_norm_linear", x, gain, eps);
  detail::check_layers("add_norm_linear", layers, x.size(-1));
  if (branch.defined() && branch.sizes() != x.sizes()) {
    throw Error("[add_norm_linear] the branch is ", branch.sizes(), "; it must be ", x.sizes(),
                ", like the stream");
  }
  auto inputs = with_layers(std::exchange(prologue.inputs, {}), layers);
  inputs.push_back(branch);
  if (needs_plain_operations(inputs)) {
    const auto stream = branch.defined() ? x + branch : x;
    return {stream, norm_linear(stream, gain, eps, layers)};
  }
  const auto backward = [prologue](const Tensors& saved, const Tensors& gradients,
                                   std::vector<bool> needed) {
    needed[0] = needed[0] || needed.back();
    Tensors all(saved.size());
    all[0] = gradients[0];
    if (gradients[1].defined())
      all = project_backward(prologue, 2, {saved, needed, gradients[1], false, gradients[0]});
    all.push_back(needed.back() ? all[0] : at::Tensor());
    return all;
  };
  // What is saved shares its version with the stream, so that backward refuses an edit of that.
  const auto sum = branch.defined() ? at::empty(x.sizes(), x.options()) : x.detach();
  const auto forward = [&] {
    const auto y = table_for(x).norm({x, gain, eps}, branch, branch.defined() ? sum : at::Tensor());
    return Tensors{sum.detach(), detail::Products(layers).forward(y)};
  };
  const auto outputs =
      as_one_node("add_norm_linear", inputs, with_layers({sum, gain}, layers), forward, backward);
  return {outputs[0], outputs[1]};
}

at::Tensor swiglu(const at::Tensor& gate_and_up) {
  const auto prologue = swiglu_prologue("swiglu", gate_and_up);
  if (!needs_plain_operations(prologue.inputs)) return as_own_node("swiglu", prologue);
  const auto halves = gate_and_up.tensor_split(2, -1);
  return at::silu(halves[0]) * halves[1];
}

at::Tensor swiglu_linear(const at::Tensor& gate_and_up, const at::Tensor& weight,
                         const at::Tensor& bias) {
  auto prologue = swiglu_prologue("swiglu_linear", gate_and_up);
  detail::check_layers("swiglu_linear", {{weight, bias}}, gate_and_up.size(-1) / 2);
  if (needs_plain_operations({gate_and_up, weight, bias}))
    return at::linear(swiglu(gate_and_up), weight, bias);
  return project("swiglu_linear", std::move(prologue), {{weight, bias}});
}

at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (x.dim() != 4)
    throw Error("[rotary] the input is ", x.sizes(), "; it must be [batch, heads, length, size]");
  check_tables("rotary", cos, sin, x.size(2), x.size(3));
  if (needs_plain_rotary(x, cos, sin)) {
    const auto halves = x.tensor_split(2, -1);
    return x * cos + at::cat({-halves[1], halves[0]}, -1) * sin;
  }
  const auto rotate = [](const at::Tensor& from, const Tensors& tables, bool backward) {
    auto to = at::empty_like(from);
    if (to.stride(3) != 1) to = at::empty(from.sizes(), from.options());
    table_for(from).rotary(from, tables[0], tables[1], backward, to);
    return Tensors{to};
  };
  return as_one_node(
      "rotary", {x}, {cos, sin}, [&] { return rotate(x, {cos, sin}, false); },
      [rotate](const Tensors& tables, const Tensors& gradients, const auto&) {
        return rotate(gradients[0], tables, true);
      })[0];
}

std::array<at::Tensor, 3> rotary_heads(const at::Tensor& joined, const at::Tensor& cos,
                                       const at::Tensor& sin, std::int64_t key_heads) {
  const auto size = width_of("rotary_heads", cos);
  if (joined.dim() != 3 || size == 0 || joined.size(2) % size != 0 || key_heads < 1 ||
      joined.size(2) / size <= 2 * key_heads) {
    throw Error("[rotary_heads] the input is ", joined.sizes(), "; it must be [batch, length, ",
                "channels], with heads of ", size, " for a query, ", key_heads, " keys and ",
                key_heads, " values");
  }
  check_tables("rotary_heads", cos, sin, joined.size(1), size);
  if (needs_plain_rotary(joined, cos, sin)) {
    const auto parts = split_heads(joined, size, key_heads);
    return {rotary(parts[0], cos, sin), rotary(parts[1], cos, sin), parts[2]};
  }
  const auto move = [](const Tensors& from, const Tensors& tables, bool backward,
                       const Tensors& to) {
    table_for(to[0]).rotary(from, tables[0], tables[1], backward, to);
  };
  const auto forward = [&] {
    const auto from = split_heads(joined, size, key_heads);
    Tensors to;
    // Token by token, which is how attention then lays out its result.
    for (const auto& part : from)
      to.push_back(at::empty_permuted(part.sizes(), {0, 2, 1, 3}, part.options()));
    move(from, {cos, sin}, false, to);
    return to;
  };
  const auto backward = [=, sizes = joined.sizes().vec()](const Tensors& tables,
                                                          const Tensors& gradients, const auto&) {
    const auto all = at::empty(sizes, tables[0].options());
    const auto to = split_heads(all, size, key_heads);
    auto from = gradients;
    for (std::size_t part = 0; part < from.size(); ++part) {
      if (!from[part].defined()) from[part] = at::zeros(to[part].sizes(), all.options());
    }
    move(from, tables, true, to);
    return Tensors{all};
  };
  const auto parts = as_one_node("rotary_heads", {joined}, {cos, sin}, forward, backward);
  return {parts[0], parts[1], parts[2]};
}

std::shared_ptr<torch::nn::Module> LinearImpl::clone(
    const std::optional<at::Device>& device) const {
  return as_fused<LinearImpl, torch::nn::LinearImpl>(*this, device);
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
}

at::Tensor SwiGLUImpl::forward(const at::Tensor& x) {
  const auto both =
      joined_linear(x, {{gate_proj->weight, gate_proj->bias}, {up_proj->weight, up_proj->bias}});
  return swiglu_linear(both, down_proj->weight, down_proj->bias);
}

}  // namespace tandem::nn
