// The table, and the layers' operations from libtorch's own, on any device and in any dtype.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/libtorch/operations.h"
#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace libtorch {
namespace {

at::ScalarType wide_type(const at::Tensor& x) { return at::toOpMathType(x.scalar_type()); }

at::Tensor wide_gain(const NormOperands& in) {
  return in.gain.to(wide_type(in.x)) + in.gain_offset;
}

at::Tensor norm(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum,
                const at::Tensor& amax) {
  auto x = branch.defined() ? sum : in.x;
  if (branch.defined()) at::add_out(x, in.x, branch);
  if (in.gain_offset == 0) return with_amax(at::rms_norm(x, {x.size(-1)}, in.gain, in.eps), amax);
  return with_amax(at::rms_norm(x.to(wide_type(x)), {x.size(-1)}, wide_gain(in), in.eps).type_as(x),
                   amax);
}

InputGradient norm_backward(const NormOperands& in, const at::Tensor& dy,
                            const at::Tensor& d_stream, const Destination& d_gain, bool recomputes,
                            const at::Tensor& amax) {
  const auto& [x, gain, eps, gain_offset] = in;
  InputGradient result;
  if (x.is_cuda() && gain_offset == 0) {
    const auto [y, scale] = at::_fused_rms_norm(x, {x.size(-1)}, gain, eps);
    const auto [dx, of_gain] =
        at::_fused_rms_norm_backward(dy.contiguous(), x, {x.size(-1)}, scale, gain, {true, true});
    deliver(of_gain, d_gain);
    result = {dx, y};
  } else {
    const auto scale = x.to(wide_type(x)).square().mean(-1, true).add_(eps).rsqrt_();
    const auto unit = x * scale;
    const auto d_unit = dy.to(wide_type(x)) * wide_gain(in);
    const auto dx = (d_unit - unit * (d_unit * unit).mean(-1, true)) * scale;
    deliver((dy * unit).sum_to_size(gain.sizes()), d_gain);
    result = {dx.type_as(x), recomputes ? norm(in, {}, {}, {}) : at::Tensor()};
  }
  if (d_stream.defined()) result.dx.add_(d_stream);
  raise_amax(result.dx, amax);
  return result;
}

at::Tensor swiglu(const at::Tensor& x, const at::Tensor& amax) {
  const auto halves = x.tensor_split(2, -1);
  return with_amax(at::silu(halves[0]).mul_(halves[1]), amax);
}

InputGradient swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                              const at::Tensor& amax) {
  const auto dx = at::empty(x.sizes(), x.options());
  const auto halves = x.tensor_split(2, -1);
  auto gradients = dx.tensor_split(2, -1);
  at::silu_backward_out(gradients[0], dy * halves[1], halves[0]);
  const auto gate = at::silu(halves[0]);
  at::mul_out(gradients[1], dy, gate);
  return {with_amax(dx, amax), recomputes ? gate.mul_(halves[1]) : at::Tensor()};
}

at::Tensor geglu(const at::Tensor& x, const at::Tensor& amax) {
  const auto halves = x.tensor_split(2, -1);
  return with_amax(at::gelu(halves[0], "tanh").mul_(halves[1]), amax);
}

InputGradient geglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                             const at::Tensor& amax) {
  const auto halves = x.tensor_split(2, -1);
  const auto gate = at::gelu(halves[0], "tanh");
  const auto dx = at::cat({at::gelu_backward(dy * halves[1], halves[0], "tanh"), dy * gate}, -1);
  return {with_amax(dx, amax), recomputes ? gate.mul_(halves[1]) : at::Tensor()};
}

void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to, const at::Tensor& amax) {
  for (std::size_t part = 0; part < from.size(); ++part) {
    const auto width = part < 2 && cos.defined() ? cos.size(-1) : 0;
    if (width < from[part].size(3)) to[part].slice(3, width).copy_(from[part].slice(3, width));
    if (width == 0) continue;
    const auto x = from[part].narrow(3, 0, width);
    auto y = to[part].narrow(3, 0, width);
    const auto sines = sin.unsqueeze(-3).tensor_split(2, -1);
    at::mul_out(y, x, cos.unsqueeze(-3));
    const auto of_x = x.tensor_split(2, -1);
    const auto of_y = y.tensor_split(2, -1);
    of_y[0].addcmul_(of_x[1], sines[backward ? 1 : 0], backward ? 1 : -1);
    of_y[1].addcmul_(of_x[0], sines[backward ? 0 : 1], backward ? -1 : 1);
  }
  for (const auto& part : to) raise_amax(part, amax);
}

Tensors qk_norm(const QkNormOperands& in) { return qk_norm_in_steps(libtorch_table(), in); }

at::Tensor qk_norm_backward(const QkNormOperands& in, at::TensorList gradients,
                            const std::array<Destination, 2>& d_gains, const at::Tensor& amax) {
  return qk_norm_backward_in_steps(libtorch_table(), in, gradients, d_gains, amax);
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, std::int64_t ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses,
                   const LogitTransform& transform) {
  const auto ignored = (targets == ignore_index).unsqueeze(1);
  const auto columns = targets.unsqueeze(1).masked_fill(ignored, 0);
  const auto values =
      transform.is_identity() ? logits : logits.to(wide_type(logits)) * transform.scale;
  if (transform.cap > 0) values.div_(transform.cap).tanh_().mul_(transform.cap);
  const auto scores = values.log_softmax(-1, wide_type(logits));
  losses.copy_(scores.gather(1, columns).neg_().masked_fill_(ignored, 0).squeeze(1));
  if (!scales.defined()) return;
  scores.exp_().scatter_(1, columns, scores.gather(1, columns).sub_(1));
  if (transform.cap > 0) scores.mul_(values.div_(transform.cap).square_().neg_().add_(1));
  auto gradient = logits;
  at::mul_out(gradient, scores, (scales * transform.scale).unsqueeze(1).masked_fill_(ignored, 0));
}

}  // namespace
}  // namespace libtorch

void deliver(const at::Tensor& gradient, const Destination& to) {
  if (to.place.defined()) to.adds ? to.place.add_(gradient) : to.place.copy_(gradient);
}

const Table& libtorch_table() {
  static constexpr Table kTable = {libtorch::norm,
                                   libtorch::norm_backward,
                                   libtorch::swiglu,
                                   libtorch::swiglu_backward,
                                   libtorch::geglu,
                                   libtorch::geglu_backward,
                                   libtorch::rotary,
                                   libtorch::qk_norm,
                                   libtorch::qk_norm_backward,
                                   libtorch::cross_entropy,
                                   libtorch::squared_norm,
                                   libtorch::adamw,
                                   libtorch::sgd,
                                   libtorch::muon_momentum,
                                   libtorch::round_to_bf16,
                                   libtorch::raise_amax,
                                   libtorch::to_fp8,
                                   libtorch::transpose_fp8,
                                   libtorch::raise_amaxes,
                                   libtorch::slices_to_fp8,
                                   libtorch::route,
                                   libtorch::route_backward,
                                   libtorch::sort_choices,
                                   libtorch::dispatch,
                                   libtorch::combine,
                                   libtorch::expert_gate,
                                   libtorch::expert_gate_backward,
                                   libtorch::store_expert_gradient};
  return kTable;
}

}  // namespace tandem::detail::kernels
