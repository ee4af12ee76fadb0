#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "device/device.h"
#include "engine/fp8_weight.h"
#include "engine/weight_call.h"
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

// The places of a node's saved tensors. Those before the targets are its inputs. With an adapter,
// the logits also get the product of `kInner`, which is the hidden states' with A, and B.
enum Operand : std::uint8_t { kHidden, kWeight, kBias, kInner, kLoraB, kTargets, kScales };

void check_loss_options(const char* call, const CrossEntropyOptions& options) {
  if (options.chunk_tokens < 0)
    throw Error("[", call, "] chunk_tokens is ", options.chunk_tokens, "; use 0 or more");
  if (!(options.logit_scale > 0) || std::isinf(options.logit_scale))
    throw Error("[", call, "] logit_scale is ", options.logit_scale, "; use a positive number");
  if (!(options.soft_cap >= 0) || std::isinf(options.soft_cap)) {
    throw Error("[", call, "] soft_cap is ", options.soft_cap,
                "; use a positive number, or 0 for none");
  }
  if (options.counted_targets.value_or(0) < 0)
    throw Error("[", call, "] counted_targets is negative; use 0 or more, or leave it unset");
}

void check_head_is_not_fp8(const char* call, const Affine& head) {
  if (head.fp8) {
    throw Error("[", call, "] the head has fp8 set, but logits are never made in FP8 here; unset ",
                "it, or use nn::linear and libtorch's cross-entropy");
  }
  if (head.weight.defined() && detail::is_held_in_fp8(head.weight)) {
    throw Error("[", call, "] the engine holds the head's weight, ", head.weight.sizes(),
                ", in FP8, but logits are never made in FP8 here; call tandem::forbid_fp8 on the ",
                "head before engine.shard");
  }
}

/// Returns the head with its adapter.
Affine checked_head(const char* call, const at::Tensor& hidden, const Affine& layer,
                    const at::Tensor& targets, const CrossEntropyOptions& options) {
  if (hidden.dim() == 0 || targets.sizes() != hidden.sizes().slice(0, hidden.dim() - 1) ||
      targets.scalar_type() != at::kLong || targets.device() != hidden.device()) {
    throw Error("[", call, "] the targets are ", targets.toString(), targets.sizes(),
                "; there must be one int64 for each row of the hidden states, ", hidden.toString(),
                hidden.sizes());
  }
  check_head_is_not_fp8(call, layer);
  auto head = detail::checked_layers(call, {layer}, hidden.size(-1))[0];
  check_loss_options(call, options);
  if (!targets.is_cpu()) return head;  // the kernels assert it, which avoids a wait
  const auto invalid = targets.masked_select(((targets < 0) | (targets >= head.weight.size(0))) &
                                             (targets != options.ignore_index));
  if (invalid.numel() > 0) {
    throw Error("[", call, "] a target is ", invalid[0].item<std::int64_t>(), ", but the head has ",
                head.weight.size(0), " classes, and ignore_index is ", options.ignore_index);
  }
  if (const auto stated = options.counted_targets) {
    const auto counted = (targets != options.ignore_index).sum().item<std::int64_t>();
    if (counted > *stated) {
      throw Error("[", call, "] counted_targets is ", *stated, ", but ", counted,
                  " targets are not ignored; pass at least that, or leave it unset");
    }
  }
  return head;
}

bool needs_plain_head(const at::Tensor& hidden, const Affine& head) {
  return detail::needs_plain_operations({hidden, head.weight, head.bias, head.lora_a, head.lora_b});
}

Tensors head_inputs(const at::Tensor& hidden, const Affine& head) {
  const auto inner =
      head.lora_a.defined() ? nn::linear(hidden, head.lora_a).mul_(head.lora_scale) : at::Tensor();
  return {hidden, head.weight, head.bias, inner, head.lora_b};
}

/// The tokens that need logits: all whose target counts, in order, and maybe some others.
class CountedRows {
 public:
  CountedRows(const at::Tensor& targets, const CrossEntropyOptions& options)
      : count_(targets.numel()) {
    if (!detail::is_gpu(targets.device())) {
      const auto counted = (targets != options.ignore_index).nonzero().view(-1);
      if (counted.numel() < count_) rows_ = counted;
    } else if (const auto stated = options.counted_targets.value_or(count_); stated < count_) {
      const auto ignored = targets == options.ignore_index;
      const auto order = at::argsort(ignored.to(at::kByte), /*stable=*/true, 0);
      at::_assert_async(ignored.index_select(0, order.narrow(0, stated, 1)),
                        "[linear_cross_entropy] more targets count than counted_targets says");
      rows_ = order.narrow(0, 0, stated);
    }
    if (rows_.defined()) count_ = rows_.numel();
  }

  std::int64_t count() const { return count_; }

  /// Room for a value of every token, which is 0 for those that are left out.
  at::Tensor make(at::IntArrayRef sizes, const at::TensorOptions& options) const {
    return rows_.defined() ? at::zeros(sizes, options) : at::empty(sizes, options);
  }

  /// `length` of these rows of `all`, from `start` on.
  at::Tensor take(const at::Tensor& all, std::int64_t start, std::int64_t length) const {
    if (!all.defined()) return all;
    return rows_.defined() ? all.index_select(0, rows_.narrow(0, start, length))
                           : all.narrow(0, start, length);
  }

  /// Has `write(place)` fill the same rows.
  template <typename Write>
  void fill(const at::Tensor& all, std::int64_t start, std::int64_t length,
            const Write& write) const {
    const auto part = all.narrow(0, start, length);
    if (!rows_.defined()) return write(part);
    const auto place = at::empty_like(part);
    write(place);
    all.index_copy_(0, rows_.narrow(0, start, length), place);
  }

 private:
  std::int64_t count_;
  /// Undefined for all.
  at::Tensor rows_;
};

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

  void add_logits(const at::Tensor& hidden, const at::Tensor& to) const {
    detail::multiply_into(to.narrow(1, 0, body_), hidden, layers_[0].weight.t(), true);
    if (rest_ > 0) detail::multiply_into(to.slice(1, body_), hidden, layers_[1].weight.t(), true);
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

/// A product that makes up the logits, the head's or its adapter's, with its operands' gradients.
class LogitTerm {
 public:
  LogitTerm(const at::Tensor& input, const Affine& layer, const CountedRows& rows, bool needs_input,
            bool needs_weight)
      : head(layer), input_(detail::as_rows(input)), rows_(rows) {
    if (needs_input) d_input = rows.make(input.sizes(), input.options());
    if (needs_weight) of_weight_.emplace(layer.weight, true);
  }

  /// Goes on to a chunk, and returns its input.
  const at::Tensor& enter(std::int64_t start, std::int64_t length) {
    start_ = start;
    chunk_.reset();
    return chunk_ = rows_.take(input_, start, length);
  }

  void backward(const at::Tensor& d_logits) {
    if (d_input.defined()) {
      rows_.fill(detail::as_rows(d_input), start_, chunk_.size(0),
                 [&](const at::Tensor& place) { head.input_gradient(d_logits, place); });
    }
    if (of_weight_)
      head.weight_gradient(d_logits, chunk_, of_weight_->place,
                           std::exchange(of_weight_->adds, true));
  }

  at::Tensor d_weight() const { return of_weight_ ? of_weight_->for_autograd() : at::Tensor(); }

  PaddedHead head;
  at::Tensor d_input;

 private:
  at::Tensor input_;
  const CountedRows& rows_;
  std::optional<detail::WeightGradient> of_weight_;
  std::int64_t start_ = 0;
  at::Tensor chunk_;
};

// Without `scales`, the gradients of the losses, it makes only the losses.
ChunkResults run_chunks(const Tensors& in, const CrossEntropyOptions& options,
                        const at::Tensor& scales = {},
                        const std::vector<bool>& needed = std::vector<bool>(kTargets)) {
  const auto wide = wide_options(in[kHidden]);
  const auto targets = in[kTargets].contiguous().view(-1);
  const auto flat_scales = scales.defined() ? scales.to(wide).contiguous().view(-1) : scales;
  const auto chunk = options.chunk_tokens > 0
                         ? options.chunk_tokens
                         : detail::chunk_tokens(detail::is_gpu(targets.device()));
  const CountedRows rows(targets, options);

  ChunkResults pass{rows.make(in[kTargets].sizes(), wide), Tensors(kTargets)};
  if (needed[kBias]) pass.gradients[kBias] = at::zeros(in[kBias].sizes(), wide);
  LogitTerm base(in[kHidden], {in[kWeight], in[kBias]}, rows, needed[kHidden], needed[kWeight]);
  std::optional<LogitTerm> adapter;
  if (in[kInner].defined())
    adapter.emplace(in[kInner], Affine{in[kLoraB]}, rows, needed[kInner], needed[kLoraB]);

  const auto table = detail::kernels::table_for(in[kHidden]);
  // Even without tokens, the weight's gradient must be written.
  for (std::int64_t start = 0; start == 0 || start < rows.count(); start += chunk) {
    const auto length = std::min(chunk, rows.count() - start);
    const auto padded = base.head.logits(base.enter(start, length));
    if (adapter) adapter->head.add_logits(adapter->enter(start, length), padded);
    const auto logits = padded.narrow(1, 0, in[kWeight].size(0));
    rows.fill(pass.losses.view(-1), start, length, [&](const at::Tensor& losses) {
      table.cross_entropy(logits, rows.take(targets, start, length), options.ignore_index,
                          rows.take(flat_scales, start, length), losses,
                          {options.logit_scale, options.soft_cap});
    });
    base.backward(padded);
    if (adapter) adapter->backward(padded);
    if (needed[kBias]) pass.gradients[kBias].add_(logits.sum(0, false, pass.losses.scalar_type()));
  }
  pass.gradients[kHidden] = base.d_input;
  pass.gradients[kWeight] = base.d_weight();
  if (adapter) {
    pass.gradients[kInner] = adapter->d_input;
    pass.gradients[kLoraB] = adapter->d_weight();
  }
  return pass;
}

at::Tensor plain_losses(const at::Tensor& hidden, const Affine& head, const at::Tensor& targets,
                        const CrossEntropyOptions& options) {
  auto logits = detail::as_rows(detail::plain_linear(hidden, head));
  logits = logits.to(wide_options(logits));
  if (options.logit_scale != 1) logits = logits * options.logit_scale;
  if (options.soft_cap > 0) logits = (logits / options.soft_cap).tanh() * options.soft_cap;
  return at::cross_entropy_loss(logits, targets.flatten(), {}, at::Reduction::None,
                                options.ignore_index)
      .view_as(targets);
}

at::Tensor chunked_losses(const at::Tensor& hidden, const Affine& head, const at::Tensor& targets,
                          const CrossEntropyOptions& options) {
  const auto inputs = head_inputs(hidden, head);
  auto saved = inputs;
  saved.push_back(targets);
  return detail::as_one_node(
      "linear_cross_entropy", inputs, saved,
      [&] { return Tensors{run_chunks(saved, options).losses}; },
      [options](const Tensors& in, const Tensors& gradients, const std::vector<bool>& needed) {
        return run_chunks(in, options, gradients[0], needed).gradients;
      })[0];
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const Affine& head,
                                const at::Tensor& targets, const CrossEntropyOptions& options) {
  const auto adapted = checked_head("linear_cross_entropy", hidden, head, targets, options);
  return detail::call_with_weight(adapted.weight, {hidden}, [&] {
    return needs_plain_head(hidden, adapted) ? plain_losses(hidden, adapted, targets, options)
                                             : chunked_losses(hidden, adapted, targets, options);
  });
}

void DeferredLoss::add_cross_entropy(const at::Tensor& hidden, const Affine& head,
                                     const at::Tensor& targets, const at::Tensor& scales,
                                     const CrossEntropyOptions& options) {
  const auto adapted = checked_head("add_cross_entropy", hidden, head, targets, options);
  const auto each = scales.defined() ? scales : at::ones({}, wide_options(hidden));
  if (!at::is_expandable_to(each.sizes(), targets.sizes())) {
    throw Error("[add_cross_entropy] the scales are ", each.sizes(),
                "; they must broadcast to the targets, ", targets.sizes());
  }
  const Tensors operands = {hidden, adapted.weight, adapted.bias, adapted.lora_a, adapted.lora_b};
  const bool has_backward =
      at::GradMode::is_enabled() && std::ranges::any_of(operands, &at::Tensor::requires_grad);
  if (!has_backward || each.requires_grad() || needs_plain_head(hidden, adapted))
    return add((linear_cross_entropy(hidden, adapted, targets, options) * each).sum());

  if (!deferred_.defined()) deferred_ = at::zeros({}, hidden.options().dtype(at::kDouble));
  const auto backward = [options, sum = deferred_](const Tensors& in, const Tensors& gradients,
                                                   const std::vector<bool>& needed) {
    const auto all = in[kScales].expand_as(in[kTargets]);
    auto pass = run_chunks(in, options, all * gradients[0], needed);
    sum.add_((pass.losses * all).sum());
    return std::move(pass.gradients);
  };
  add(detail::call_with_weight(adapted.weight, {hidden}, [&] {
    const auto inputs = head_inputs(hidden, adapted);
    auto saved = inputs;
    saved.insert(saved.end(), {targets, each.to(wide_options(hidden))});
    return detail::as_one_node(
        "DeferredLoss", inputs, saved, [&] { return Tensors{at::zeros({}, wide_options(hidden))}; },
        backward)[0];
  }));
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
