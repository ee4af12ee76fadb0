#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "device/device.h"
#include "engine/weight_gradient.h"
#include "kernels/table.h"
#include "nn/chunk.h"
#include "nn/node.h"
#include "nn/products.h"
#include "tandem/engine.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

using detail::Tensors;

// The places of a node's saved tensors. The first three are its inputs.
enum Operand : std::uint8_t { kHidden, kWeight, kBias, kTargets, kScales };

void check_targets(const char* call, const at::Tensor& hidden, const Affine& head,
                   const at::Tensor& targets, const CrossEntropyOptions& options) {
  if (hidden.dim() == 0 || targets.sizes() != hidden.sizes().slice(0, hidden.dim() - 1) ||
      targets.scalar_type() != at::kLong || targets.device() != hidden.device()) {
    throw Error("[", call, "] the targets are ", targets.toString(), targets.sizes(),
                "; there must be one int64 for each row of the hidden states, ", hidden.toString(),
                hidden.sizes());
  }
  detail::check_layers(call, {head}, hidden.size(-1));
  if (options.chunk_tokens < 0)
    throw Error("[", call, "] chunk_tokens is ", options.chunk_tokens, "; use 0 or more");
  if (!targets.is_cpu()) return;  // the kernels assert it, which avoids a wait
  const auto invalid = targets.masked_select(((targets < 0) | (targets >= head.weight.size(0))) &
                                             (targets != options.ignore_index));
  if (invalid.numel() > 0) {
    throw Error("[", call, "] a target is ", invalid[0].item<std::int64_t>(), ", but the head has ",
                head.weight.size(0), " classes, and ignore_index is ", options.ignore_index);
  }
}

at::TensorOptions wide_options(const at::Tensor& like) {
  return like.options().dtype(at::toOpMathType(like.scalar_type()));
}

// cuBLAS's fast kernels need sizes and strides that are multiples of 8. So on a GPU the last few
// classes form a layer of their own, filled up with zeros. Their logits, which are 0, pad the rows.
class PaddedHead {
 public:
  explicit PaddedHead(const Affine& head) {
    constexpr std::int64_t kMultiple = 8;
    const auto classes = head.weight.size(0);
    rest_ = detail::is_gpu(head.weight.device()) && classes > kMultiple ? classes % kMultiple : 0;
    body_ = classes - rest_;
    const auto rows = [](const at::Tensor& all, std::int64_t first, std::int64_t count) {
      return all.defined() ? all.narrow(0, first, count) : all;
    };
    layers_.push_back({rows(head.weight, 0, body_), rows(head.bias, 0, body_)});
    if (rest_ == 0) return;
    const auto padded = [&](const at::Tensor& all) {
      if (!all.defined()) return all;
      auto sizes = all.sizes().vec();
      sizes[0] = kMultiple;
      auto tail = at::zeros(sizes, all.options());
      rows(tail, 0, rest_).copy_(rows(all, body_, rest_));
      return tail;
    };
    layers_.push_back({padded(head.weight), padded(head.bias)});
  }

  at::Tensor logits(const at::Tensor& hidden) const {
    return detail::Products(layers_).forward(hidden);
  }

  void input_gradient(const at::Tensor& d_logits, const at::Tensor& to) const {
    detail::multiply_into(to, d_logits.narrow(1, 0, body_), layers_[0].weight, false);
    if (rest_ > 0) detail::multiply_into(to, d_logits.slice(1, body_), layers_[1].weight, true);
  }

  void weight_gradient(const at::Tensor& d_logits, const at::Tensor& hidden, const at::Tensor& to,
                       bool adds) const {
    detail::multiply_into(to.narrow(0, 0, body_), d_logits.narrow(1, 0, body_).t(), hidden, adds);
    if (rest_ == 0) return;
    const auto tail = at::empty(layers_[1].weight.sizes(), to.options());
    detail::multiply_into(tail, d_logits.slice(1, body_).t(), hidden, false);
    detail::kernels::deliver(tail.narrow(0, 0, rest_), {to.slice(0, body_), adds});
  }

 private:
  std::int64_t body_;
  std::int64_t rest_;
  std::vector<Affine> layers_;
};

struct ChunkResults {
  at::Tensor losses;
  Tensors gradients;
};

// Without `scales`, the gradients of the losses, it makes only the losses.
ChunkResults run_chunks(const Tensors& in, const CrossEntropyOptions& options,
                        const at::Tensor& scales = {},
                        const std::vector<bool>& needed = {false, false, false}) {
  const auto hidden = detail::as_rows(in[kHidden]);
  const auto& weight = in[kWeight];
  const auto targets = in[kTargets].contiguous().view(-1);
  const auto count = hidden.size(0);
  const auto flat_scales =
      scales.defined() ? scales.to(wide_options(hidden)).contiguous().view(-1) : scales;
  const auto chunk = options.chunk_tokens > 0
                         ? options.chunk_tokens
                         : detail::chunk_tokens(detail::is_gpu(hidden.device()));

  ChunkResults pass{at::empty(in[kTargets].sizes(), wide_options(hidden)), Tensors(3)};
  if (needed[kHidden]) pass.gradients[kHidden] = at::empty(in[kHidden].sizes(), hidden.options());
  if (needed[kBias]) pass.gradients[kBias] = at::zeros(in[kBias].sizes(), wide_options(hidden));
  std::optional<detail::WeightGradient> of_weight;
  if (needed[kWeight]) of_weight.emplace(weight, true);

  const PaddedHead head({weight, in[kBias]});
  const auto table = detail::kernels::table_for(hidden);
  // Even without tokens, the weight's gradient must be written.
  for (std::int64_t start = 0; start == 0 || start < count; start += chunk) {
    const auto part = [&](const at::Tensor& all) {
      return all.defined() ? all.narrow(0, start, std::min(chunk, count - start)) : all;
    };
    const auto padded = head.logits(part(hidden));
    const auto logits = padded.narrow(1, 0, weight.size(0));
    table.cross_entropy(logits, part(targets), options.ignore_index, part(flat_scales),
                        part(pass.losses.view(-1)));
    if (needed[kHidden])
      head.input_gradient(padded, part(detail::as_rows(pass.gradients[kHidden])));
    if (needed[kBias]) pass.gradients[kBias].add_(logits.sum(0, false, pass.losses.scalar_type()));
    if (of_weight)
      head.weight_gradient(padded, part(hidden), of_weight->place,
                           std::exchange(of_weight->adds, true));
  }
  if (of_weight) pass.gradients[kWeight] = of_weight->for_autograd();
  return pass;
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const Affine& head,
                                const at::Tensor& targets, const CrossEntropyOptions& options) {
  check_targets("linear_cross_entropy", hidden, head, targets, options);
  const Tensors inputs = {hidden, head.weight, head.bias};
  if (detail::needs_plain_operations(inputs)) {
    const auto logits = detail::as_rows(at::linear(hidden, head.weight, head.bias));
    return at::cross_entropy_loss(logits.to(wide_options(logits)), targets.flatten(), {},
                                  at::Reduction::None, options.ignore_index)
        .view_as(targets);
  }
  const Tensors saved = {hidden, head.weight, head.bias, targets};
  return detail::as_one_node(
      "linear_cross_entropy", inputs, saved,
      [&] { return Tensors{run_chunks(saved, options).losses}; },
      [options](const Tensors& in, const Tensors& gradients, const std::vector<bool>& needed) {
        return run_chunks(in, options, gradients[0], needed).gradients;
      })[0];
}

void DeferredLoss::add_cross_entropy(const at::Tensor& hidden, const Affine& head,
                                     const at::Tensor& targets, const at::Tensor& scales,
                                     const CrossEntropyOptions& options) {
  check_targets("add_cross_entropy", hidden, head, targets, options);
  const auto each = scales.defined() ? scales : at::ones({}, wide_options(hidden));
  if (!at::is_expandable_to(each.sizes(), targets.sizes())) {
    throw Error("[add_cross_entropy] the scales are ", each.sizes(),
                "; they must broadcast to the targets, ", targets.sizes());
  }
  const Tensors inputs = {hidden, head.weight, head.bias};
  const bool has_backward =
      at::GradMode::is_enabled() && std::ranges::any_of(inputs, &at::Tensor::requires_grad);
  if (!has_backward || each.requires_grad() || detail::needs_plain_operations(inputs))
    return add((linear_cross_entropy(hidden, head, targets, options) * each).sum());

  if (!deferred_.defined()) deferred_ = at::zeros({}, hidden.options().dtype(at::kDouble));
  const auto backward = [options, sum = deferred_](const Tensors& in, const Tensors& gradients,
                                                   const std::vector<bool>& needed) {
    const auto all = in[kScales].expand_as(in[kTargets]);
    auto pass = run_chunks(in, options, all * gradients[0], needed);
    sum.add_((pass.losses * all).sum());
    return std::move(pass.gradients);
  };
  add(detail::as_one_node(
      "DeferredLoss", inputs,
      {hidden, head.weight, head.bias, targets, each.to(wide_options(hidden))},
      [&] { return Tensors{at::zeros({}, wide_options(hidden))}; }, backward)[0]);
}

void DeferredLoss::add(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1)
    throw Error("[DeferredLoss] a loss is ", loss.sizes(), "; sum it to one element");
  const auto term = loss.reshape({}).to(wide_options(loss));
  known_ = known_.defined() ? known_ + term : term;
}

at::Tensor DeferredLoss::value() const {
  if (!known_.defined()) throw Error("[DeferredLoss] value was called before any loss was added");
  if (deferred_.defined()) {
    throw Error(
        "[DeferredLoss] a cross-entropy is computed only during backward; take the result of "
        "backward, or add the losses under NoGradGuard");
  }
  return known_;
}

namespace {

template <typename Weight>
at::Tensor run_backward(Engine& engine, const at::Tensor& known, const at::Tensor& deferred,
                        const Weight& weight) {
  if (!known.defined()) throw Error("[DeferredLoss] backward was called before any loss was added");
  engine.backward(known, weight);
  if (!deferred.defined()) return known.detach();
  detail::add_to_step_loss(engine, deferred);
  return known.detach() + deferred.type_as(known);
}

}  // namespace

at::Tensor DeferredLoss::backward(Engine& engine, double weight) {
  return run_backward(engine, std::exchange(known_, {}), std::exchange(deferred_, {}), weight);
}

at::Tensor DeferredLoss::backward(Engine& engine, const at::Tensor& weight) {
  return run_backward(engine, std::exchange(known_, {}), std::exchange(deferred_, {}), weight);
}

}  // namespace tandem::nn
