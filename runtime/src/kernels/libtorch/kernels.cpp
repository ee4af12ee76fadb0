// Every operation from libtorch's own, on any device and in any dtype.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace libtorch {
namespace {

at::ScalarType wide_type(const at::Tensor& x) { return at::toOpMathType(x.scalar_type()); }

at::Tensor norm(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum) {
  auto x = branch.defined() ? sum : in.x;
  if (branch.defined()) at::add_out(x, in.x, branch);
  return at::rms_norm(x, {x.size(-1)}, in.gain, in.eps);
}

InputGradient norm_backward(const NormOperands& in, const at::Tensor& dy,
                            const at::Tensor& d_stream, const Destination& d_gain,
                            bool recomputes) {
  const auto& [x, gain, eps] = in;
  InputGradient result;
  if (x.is_cuda()) {
    const auto [y, scale] = at::_fused_rms_norm(x, {x.size(-1)}, gain, eps);
    const auto [dx, of_gain] =
        at::_fused_rms_norm_backward(dy.contiguous(), x, {x.size(-1)}, scale, gain, {true, true});
    deliver(of_gain, d_gain);
    result = {dx, y};
  } else {
    const auto scale = x.to(wide_type(x)).square().mean(-1, true).add_(eps).rsqrt_();
    const auto unit = x * scale;
    const auto d_unit = dy.to(wide_type(x)) * gain;
    const auto dx = (d_unit - unit * (d_unit * unit).mean(-1, true)) * scale;
    deliver((dy * unit).sum_to_size(gain.sizes()), d_gain);
    result = {dx.type_as(x), recomputes ? norm(in, {}, {}) : at::Tensor()};
  }
  if (d_stream.defined()) result.dx.add_(d_stream);
  return result;
}

at::Tensor swiglu(const at::Tensor& x) {
  const auto halves = x.tensor_split(2, -1);
  return at::silu(halves[0]).mul_(halves[1]);
}

InputGradient swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes) {
  const auto dx = at::empty(x.sizes(), x.options());
  const auto halves = x.tensor_split(2, -1);
  auto gradients = dx.tensor_split(2, -1);
  at::silu_backward_out(gradients[0], dy * halves[1], halves[0]);
  const auto gate = at::silu(halves[0]);
  at::mul_out(gradients[1], dy, gate);
  return {dx, recomputes ? gate.mul_(halves[1]) : at::Tensor()};
}

void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to) {
  const auto sines = sin.tensor_split(2, -1);
  for (std::size_t part = 0; part < from.size(); ++part) {
    auto y = to[part];
    if (part == 2) {
      y.copy_(from[part]);
      continue;
    }
    at::mul_out(y, from[part], cos);
    const auto of_x = from[part].tensor_split(2, -1);
    const auto of_y = y.tensor_split(2, -1);
    of_y[0].addcmul_(of_x[1], sines[backward ? 1 : 0], backward ? 1 : -1);
    of_y[1].addcmul_(of_x[0], sines[backward ? 0 : 1], backward ? -1 : 1);
  }
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, std::int64_t ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses) {
  const auto ignored = (targets == ignore_index).unsqueeze(1);
  const auto columns = targets.unsqueeze(1).masked_fill(ignored, 0);
  const auto scores = logits.log_softmax(-1, wide_type(logits));
  losses.copy_(scores.gather(1, columns).neg_().masked_fill_(ignored, 0).squeeze(1));
  if (!scales.defined()) return;
  scores.exp_().scatter_(1, columns, scores.gather(1, columns).sub_(1));
  auto gradient = logits;
  at::mul_out(gradient, scores, scales.unsqueeze(1).masked_fill(ignored, 0));
}

at::Tensor squared_norm(at::TensorList gradients) {
  // The CPU's dot product sums in fp32 from left to right, so it gets short pieces.
  const std::int64_t length = gradients[0].is_cpu() ? 1 << 16 : 1 << 28;
  const auto total = at::zeros({}, gradients[0].options().dtype(at::kDouble));
  for (const auto& gradient : gradients) {
    for (const auto& piece : gradient.split(length)) total.add_(at::dot(piece, piece));
  }
  return total;
}

void adamw(const UpdateOperands& on, const AdamWSettings& settings) {
  at::_foreach_add_(on.steps, 1 - on.skip);  // the kernel leaves the count to us
  at::_fused_adamw_(on.weights, on.gradients, on.state[0], on.state[1], on.state[2], on.steps,
                    settings.lr, settings.beta1, settings.beta2, settings.weight_decay,
                    settings.eps, !on.state[2].empty(), false, on.divisor, on.skip);
}

void sgd(const UpdateOperands& on, const SgdSettings& settings) {
  at::_fused_sgd_(on.weights, on.gradients, on.state[0], settings.weight_decay, settings.momentum,
                  settings.lr, 0, settings.nesterov, false, false, on.divisor, on.skip);
}

}  // namespace
}  // namespace libtorch

void deliver(const at::Tensor& gradient, const Destination& to) {
  if (to.place.defined()) to.adds ? to.place.add_(gradient) : to.place.copy_(gradient);
}

const Table& libtorch_table() {
  static constexpr Table kTable = {
      libtorch::norm,   libtorch::norm_backward, libtorch::swiglu,       libtorch::swiglu_backward,
      libtorch::rotary, libtorch::cross_entropy, libtorch::squared_norm, libtorch::adamw,
      libtorch::sgd};
  return kTable;
}

}  // namespace tandem::detail::kernels
