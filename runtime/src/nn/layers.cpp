#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <utility>

#include "engine/weight_gradient.h"
#include "kernels/table.h"
#include "nn/fp8_products.h"
#include "nn/gradient_amax.h"
#include "nn/node.h"
#include "nn/norm.h"
#include "nn/products.h"
#include "tandem/error.h"
#include "tandem/lora.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

using detail::AmaxSender;
using detail::as_one_node;
using detail::needs_plain_operations;
using detail::Tensors;
using detail::kernels::Table;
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
  /// It raises `amax` to its result's, unless that is undefined.
  std::function<at::Tensor(const Tensors& inputs, const at::Tensor& amax)> forward;
  std::function<PrologueGradients(const BackwardRequest&)> backward;
  /// Whether its own gradients depend on the inputs.
  bool needs_inputs = true;
};

std::int64_t width_of(const char* call, const at::Tensor& x) {
  if (!x.defined() || x.dim() == 0) throw Error("[", call, "] the input needs a last dimension");
  return x.size(-1);
}

std::vector<Affine> prepared(const char* call, const std::vector<Affine>& layers,
                             std::int64_t width) {
  return detail::with_fp8(call, detail::checked_layers(call, layers, width));
}

Prologue identity_prologue(const at::Tensor& x) {
  return {{x},
          [](const Tensors& in, const at::Tensor& amax) {
            if (amax.defined()) table_for(in[0]).raise_amax(in[0], amax);
            return in[0];
          },
          [](const BackwardRequest& request) {
            return PrologueGradients{{request.dy}, request.saved[0]};
          },
          false};
}

Prologue norm_prologue(const char* call, const at::Tensor& x, const at::Tensor& gain, double eps,
                       double offset) {
  detail::check_gain(call, gain, width_of(call, x));
  const auto backward = [eps, offset](const BackwardRequest& request) {
    const auto& in = request.saved;
    const auto [dx, d_gain, y] =
        detail::norm_gradients({in[0], in[1], eps, offset}, request.dy, request.d_stream,
                               request.needed[1], request.recomputes);
    return PrologueGradients{{dx, d_gain}, y};
  };
  return {{x, gain},
          [eps, offset](const Tensors& in, const at::Tensor& amax) {
            return table_for(in[0]).norm({in[0], in[1], eps, offset}, {}, {}, amax);
          },
          backward};
}

/// activation(gate) * up
struct Gate {
  decltype(&Table::swiglu) forward;
  decltype(&Table::swiglu_backward) backward;
  at::Tensor (*activation)(const at::Tensor& x);
};

constexpr Gate kSwiglu = {&Table::swiglu, &Table::swiglu_backward,
                          [](const at::Tensor& x) { return at::silu(x); }};
constexpr Gate kGeglu = {&Table::geglu, &Table::geglu_backward,
                         [](const at::Tensor& x) { return at::gelu(x, "tanh"); }};

Prologue gate_prologue(const char* call, const Gate& gate, const at::Tensor& x) {
  if (width_of(call, x) % 2 != 0)
    throw Error("[", call, "] the input is ", x.sizes(), "; its last dimension must be even");
  return {{x},
          [gate](const Tensors& in, const at::Tensor& amax) {
            return (table_for(in[0]).*gate.forward)(in[0], amax);
          },
          [gate](const BackwardRequest& request) {
            const auto& both = request.saved[0];
            const AmaxSender sender(both);
            const auto [dx, y] = (table_for(both).*gate.backward)(
                both, request.dy, request.recomputes, sender.amax());
            sender.send(dx);
            return PrologueGradients{{dx}, y};
          }};
}

at::Tensor as_own_node(const char* call, const Prologue& prologue) {
  return as_one_node(
      call, prologue.inputs, prologue.inputs,
      [&] { return Tensors{prologue.forward(prologue.inputs, {})}; },
      [backward = prologue.backward](const Tensors& saved, const Tensors& gradients,
                                     const std::vector<bool>& needed) {
        return backward({saved, needed, gradients[0]}).of_inputs;
      })[0];
}

Tensors with_layers(Tensors inputs, const std::vector<Affine>& layers) {
  for (const auto& layer : layers)
    inputs.insert(inputs.end(), {layer.weight, layer.bias, layer.lora_a, layer.lora_b});
  return inputs;
}

/// A prologue's inputs, the layers' tensors, their amaxes, and the inner tensor of their adapters.
Tensors to_save(const Tensors& own, const std::vector<Affine>& layers, const at::Tensor& amaxes,
                const at::Tensor& inner) {
  auto all = with_layers(own, layers);
  all.insert(all.end(), {amaxes, inner});
  return all;
}

/// What a backward keeps of the layers beside the saved tensors.
std::vector<Affine> without_tensors(std::vector<Affine> layers) {
  for (auto& layer : layers) layer = {.lora_scale = layer.lora_scale, .fp8 = layer.fp8};
  return layers;
}

/// Backward through a prologue, which has `count` inputs, and the layers after it. The saved
/// tensors are those of `to_save`, and the request's `dy` is the layers'.
Tensors project_backward(const Prologue& prologue, std::size_t count, std::vector<Affine> layers,
                         BackwardRequest request) {
  const auto& saved = request.saved;
  const auto& needed = request.needed;
  const bool needs_dx = needed[0] || needed[count - 1];
  bool needs_d_inner = needs_dx;
  for (auto i = count; auto& layer : layers) {
    layer = {saved[i + detail::kLayerWeight],
             saved[i + detail::kLayerBias],
             saved[i + detail::kLayerA],
             saved[i + detail::kLayerB],
             layer.lora_scale,
             layer.fp8};
    needs_d_inner = needs_d_inner || needed[i + detail::kLayerA];
    request.recomputes =
        request.recomputes || needed[i + detail::kLayerWeight] || needed[i + detail::kLayerA];
    i += detail::kLayerTensors;
  }
  detail::Products products(std::move(layers), saved[saved.size() - 2]);
  const auto dy = request.dy.contiguous();
  products.begin_backward(dy, needs_dx, needed, count);
  const auto d_inner = needs_d_inner && !products.adapters().empty()
                           ? products.adapters().inner_gradient(detail::as_rows(dy))
                           : at::Tensor();
  PrologueGradients gradients{Tensors(count)};
  if (needs_dx) {
    request.dy = products.input_gradient(dy, d_inner);
    gradients = prologue.backward(request);
    request.dy.reset();
  } else if (request.recomputes) {
    gradients.result = prologue.forward(saved, {});
  }
  for (auto& each : products.gradients(std::move(gradients.result), saved.back(), dy, d_inner))
    gradients.of_inputs.push_back(std::move(each));
  return gradients.of_inputs;
}

detail::NodeKind kind_of(const at::Tensor& amaxes) {
  return amaxes.defined() ? detail::NodeKind::kCastsToFp8 : detail::NodeKind::kUsual;
}

at::Tensor project(const char* call, Prologue prologue, const std::vector<Affine>& layers) {
  const auto own = std::exchange(prologue.inputs, {});
  const auto backward = [prologue, count = own.size(), settings = without_tensors(layers)](
                            const Tensors& saved, const Tensors& gradients,
                            const std::vector<bool>& needed) {
    return project_backward(prologue, count, settings, {saved, needed, gradients[0]});
  };
  const bool saves_own =
      prologue.needs_inputs || std::ranges::any_of(layers, [](const Affine& layer) {
        return layer.weight.requires_grad() || layer.lora_a.requires_grad();
      });
  const auto inner = detail::Adapters(layers).make_inner(own[0]);
  const auto amaxes = detail::make_amaxes(layers);
  const auto forward = [&] {
    auto x = prologue.forward(own, detail::input_amax(amaxes));
    return Tensors{detail::Products(layers, amaxes).forward(std::move(x), inner)};
  };
  return as_one_node(call, with_layers(own, layers),
                     to_save(saves_own ? own : Tensors(own.size()), layers, amaxes, inner), forward,
                     backward, kind_of(amaxes))[0];
}

at::Tensor plain_gate(const Gate& gate, const at::Tensor& gate_and_up) {
  const auto halves = gate_and_up.tensor_split(2, -1);
  return gate.activation(halves[0]) * halves[1];
}

at::Tensor gated(const char* call, const Gate& gate, const at::Tensor& gate_and_up) {
  const auto prologue = gate_prologue(call, gate, gate_and_up);
  return needs_plain_operations(prologue.inputs) ? plain_gate(gate, gate_and_up)
                                                 : as_own_node(call, prologue);
}

at::Tensor gated_linear(const char* call, const Gate& gate, const at::Tensor& gate_and_up,
                        const Affine& layer) {
  auto prologue = gate_prologue(call, gate, gate_and_up);
  const auto layers = prepared(call, {layer}, gate_and_up.size(-1) / 2);
  if (needs_plain_operations(with_layers(prologue.inputs, layers)))
    return detail::plain_linear(gated(call, gate, gate_and_up), layers[0]);
  return project(call, std::move(prologue), layers);
}

}  // namespace

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return linear(x, Affine{weight, bias});
}

at::Tensor linear(const at::Tensor& x, const Affine& layer) {
  const auto layers = prepared("linear", {layer}, width_of("linear", x));
  if (needs_plain_operations(with_layers({x}, layers))) return detail::plain_linear(x, layers[0]);
  return project("linear", identity_prologue(x), layers);
}

at::Tensor joined_linear(const at::Tensor& x, const std::vector<Affine>& layers) {
  const auto adapted = prepared("joined_linear", layers, width_of("joined_linear", x));
  if (!needs_plain_operations(with_layers({x}, adapted)))
    return project("joined_linear", identity_prologue(x), adapted);
  Tensors results;
  for (const auto& layer : adapted) results.push_back(detail::plain_linear(x, layer));
  return at::cat(results, -1);
}

at::Tensor embedding(const at::Tensor& weight, const at::Tensor& ids, std::int64_t padding_idx) {
  if (with_adapter({weight}).lora_a.defined()) {
    throw Error("[embedding] the weight has a LoRA adapter, which only linear layers apply; leave ",
                "the layer that shares it out of the targets");
  }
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

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& gain, double eps, double gain_offset) {
  const auto prologue = norm_prologue("rms_norm", x, gain, eps, gain_offset);
  if (!needs_plain_operations(prologue.inputs)) return as_own_node("rms_norm", prologue);
  if (gain_offset == 0) return at::rms_norm(x, {x.size(-1)}, gain, eps);
  const auto wide = at::toOpMathType(x.scalar_type());
  return at::rms_norm(x.to(wide), {x.size(-1)}, gain.to(wide) + gain_offset, eps).type_as(x);
}

at::Tensor norm_linear(const at::Tensor& x, const at::Tensor& gain, double eps,
                       const std::vector<Affine>& layers, double gain_offset) {
  auto prologue = norm_prologue("norm_linear", x, gain, eps, gain_offset);
  const auto adapted = prepared("norm_linear", layers, x.size(-1));
  if (needs_plain_operations(with_layers(prologue.inputs, adapted)))
    return joined_linear(rms_norm(x, gain, eps, gain_offset), adapted);
  return project("norm_linear", std::move(prologue), adapted);
}

std::array<at::Tensor, 2> add_norm_linear(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& gain, double eps,
                                          const std::vector<Affine>& layers, double gain_offset) {
  auto prologue = norm_prologue("add_norm_linear", x, gain, eps, gain_offset);
  const auto adapted = prepared("add_norm_linear", layers, x.size(-1));
  detail::check_branch("add_norm_linear", x, branch);
  auto inputs = with_layers(std::exchange(prologue.inputs, {}), adapted);
  inputs.push_back(branch);
  if (needs_plain_operations(inputs)) {
    const auto stream = branch.defined() ? x + branch : x;
    return {stream, norm_linear(stream, gain, eps, adapted, gain_offset)};
  }
  const auto backward = [prologue, settings = without_tensors(adapted)](const Tensors& saved,
                                                                        const Tensors& gradients,
                                                                        std::vector<bool> needed) {
    needed[0] = needed[0] || needed.back();
    Tensors all(needed.size() - 1);
    all[0] = gradients[0];
    if (gradients[1].defined()) {
      all = project_backward(prologue, 2, settings,
                             {saved, needed, gradients[1], false, gradients[0]});
    }
    all.push_back(needed.back() ? all[0] : at::Tensor());
    return all;
  };
  // What is saved shares its version with the stream, so that backward refuses an edit of that.
  const auto sum = branch.defined() ? at::empty(x.sizes(), x.options()) : x.detach();
  const auto inner = detail::Adapters(adapted).make_inner(x);
  const auto amaxes = detail::make_amaxes(adapted);
  const auto forward = [&] {
    auto y = table_for(x).norm({x, gain, eps, gain_offset}, branch,
                               branch.defined() ? sum : at::Tensor(), detail::input_amax(amaxes));
    return Tensors{sum.detach(), detail::Products(adapted, amaxes).forward(std::move(y), inner)};
  };
  const auto outputs =
      as_one_node("add_norm_linear", inputs, to_save({sum, gain}, adapted, amaxes, inner), forward,
                  backward, kind_of(amaxes));
  return {outputs[0], outputs[1]};
}

at::Tensor swiglu(const at::Tensor& gate_and_up) { return gated("swiglu", kSwiglu, gate_and_up); }

at::Tensor swiglu_linear(const at::Tensor& gate_and_up, const at::Tensor& weight,
                         const at::Tensor& bias) {
  return swiglu_linear(gate_and_up, Affine{weight, bias});
}

at::Tensor swiglu_linear(const at::Tensor& gate_and_up, const Affine& layer) {
  return gated_linear("swiglu_linear", kSwiglu, gate_and_up, layer);
}

at::Tensor geglu(const at::Tensor& gate_and_up) { return gated("geglu", kGeglu, gate_and_up); }

at::Tensor geglu_linear(const at::Tensor& gate_and_up, const Affine& layer) {
  return gated_linear("geglu_linear", kGeglu, gate_and_up, layer);
}

}  // namespace tandem::nn
