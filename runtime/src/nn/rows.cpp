#include "nn/rows.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cstddef>

#include "nn/kernels.h"
#include "nn/parallel.h"

namespace tandem::detail::rows {
namespace {

using Index = std::int64_t;

bool has_kernel(const at::Tensor& x) {
  return x.is_cpu() && x.numel() > 0 &&
         (x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16);
}

kernels::Row row_of(const at::Tensor& x) { return {x.scalar_type() == at::kBFloat16, x.size(-1)}; }

Index count_rows(const at::Tensor& x) { return x.numel() / x.size(-1); }

at::ScalarType wide_type(const at::Tensor& x) { return at::toOpMathType(x.scalar_type()); }

/// The rows of a contiguous tensor, which it keeps alive.
class Rows {
 public:
  explicit Rows(const at::Tensor& tensor)
      : tensor_(tensor.contiguous()),
        first_(static_cast<std::byte*>(tensor_.data_ptr())),
        stride_(tensor.size(-1) * tensor.element_size()) {}
  void* operator[](Index row) const { return first_ + (row * stride_); }
  const at::Tensor& tensor() const { return tensor_; }

 private:
  at::Tensor tensor_;
  std::byte* first_;
  Index stride_;
};

template <typename Task>
void in_parallel(Index tasks, Index elements_each, const Task& task) {
  constexpr Index kWorthAThread = 1 << 15;
  in_parallel_ranges(tasks, 1 + (kWorthAThread / elements_each), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) task(i);
  });
}

at::Tensor inverse_rms(const at::Tensor& wide, double eps) {
  return wide.square().mean(-1, true).add_(eps).rsqrt_();
}

}  // namespace

at::Tensor norm(const at::Tensor& x, const at::Tensor& gain, double eps) {
  if (!has_kernel(x)) return at::rms_norm(x, {x.size(-1)}, gain, eps);
  const Rows from(x), gains(gain), to(at::empty(x.sizes(), x.options()));
  in_parallel(count_rows(x), x.size(-1), [&, row = row_of(x)](Index i) {
    kernels::norm(row, from[i], gains[0], static_cast<float>(eps), to[i]);
  });
  return to.tensor();
}

Undone norm_backward(const at::Tensor& x, const at::Tensor& gain, double eps, const at::Tensor& dy,
                     bool remake) {
  if (x.is_cuda()) {
    const auto [y, scale] = at::_fused_rms_norm(x, {x.size(-1)}, gain, eps);
    const auto [dx, d_gain] =
        at::_fused_rms_norm_backward(dy.contiguous(), x, {x.size(-1)}, scale, gain, {true, true});
    return {{dx, d_gain}, y};
  }
  if (!has_kernel(x)) {
    const auto scale = inverse_rms(x.to(wide_type(x)), eps);
    const auto unit = x * scale;
    const auto d_unit = dy.to(wide_type(x)) * gain;
    const auto dx = (d_unit - unit * (d_unit * unit).mean(-1, true)) * scale;
    return {{dx.type_as(x), (dy * unit).sum_to_size(gain.sizes()).type_as(x)},
            remake ? norm(x, gain, eps) : at::Tensor()};
  }
  // The gain's gradient is summed in fixed blocks, so that threads do not change it.
  constexpr Index kBlock = 64;
  const Index count = count_rows(x);
  const Index blocks = (count + kBlock - 1) / kBlock;
  const Rows from(x), gains(gain), gradient(dy), dx(at::empty(x.sizes(), x.options()));
  const Rows sums(at::zeros({blocks, x.size(-1)}, at::kFloat));
  in_parallel(blocks, kBlock * x.size(-1), [&, row = row_of(x)](Index block) {
    for (Index i = block * kBlock; i < std::min(count, (block + 1) * kBlock); ++i) {
      kernels::norm_backward(row, from[i], gains[0], static_cast<float>(eps), gradient[i], remake,
                             dx[i], static_cast<float*>(sums[block]));
    }
  });
  return {{dx.tensor(), sums.tensor().sum(0).type_as(x)},
          remake ? gradient.tensor() : at::Tensor()};
}

at::Tensor swiglu(const at::Tensor& x) {
  const auto halves = x.tensor_split(2, -1);
  if (!has_kernel(x)) return at::silu(halves[0]).mul_(halves[1]);
  const Rows from(x), to(at::empty(halves[0].sizes(), x.options()));
  in_parallel(count_rows(x), x.size(-1),
              [&, row = row_of(halves[0])](Index i) { kernels::swiglu(row, from[i], to[i]); });
  return to.tensor();
}

Undone swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool remake) {
  const auto dx = at::empty(x.sizes(), x.options());
  if (!has_kernel(x)) {
    const auto halves = x.tensor_split(2, -1);
    auto gradients = dx.tensor_split(2, -1);
    at::silu_backward_out(gradients[0], dy * halves[1], halves[0]);
    const auto gate = at::silu(halves[0]);
    at::mul_out(gradients[1], dy, gate);
    return {{dx}, remake ? gate.mul_(halves[1]) : at::Tensor()};
  }
  const Rows from(x), gradient(dy), to(dx);
  in_parallel(count_rows(x), x.size(-1), [&, row = row_of(dy)](Index i) {
    kernels::swiglu_backward(row, from[i], gradient[i], remake, to[i]);
  });
  return {{dx}, remake ? gradient.tensor() : at::Tensor()};
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::Tensor y) {
  if (!has_kernel(x)) {
    at::mul_out(y, x, cos);
    const auto from = x.tensor_split(2, -1);
    const auto to = y.tensor_split(2, -1);
    const auto sines = sin.tensor_split(2, -1);
    to[0].addcmul_(from[1], sines[backward ? 1 : 0], backward ? 1 : -1);
    to[1].addcmul_(from[0], sines[backward ? 0 : 1], backward ? -1 : 1);
    return;
  }
  const auto dense = x.stride(3) == 1 ? x : x.contiguous();
  const auto heads_of = [](const at::Tensor& tensor) {
    return [first = static_cast<std::byte*>(tensor.data_ptr()), strides = tensor.strides(),
            width = tensor.element_size()](Index batch, Index head, Index position) {
      return first +
             (width * ((batch * strides[0]) + (head * strides[1]) + (position * strides[2])));
    };
  };
  const auto from = heads_of(dense);
  const auto to = heads_of(y);
  const Rows cosines(cos), sines(sin);
  const Index heads = x.size(1);
  const Index length = x.size(2);
  in_parallel(x.size(0) * length, heads * x.size(3), [&, row = row_of(x)](Index token) {
    const Index batch = token / length;
    const Index position = token % length;
    for (Index head = 0; head < heads; ++head) {
      kernels::rotate(row, from(batch, head, position), cosines[position], sines[position],
                      backward, to(batch, head, position));
    }
  });
}

at::Tensor cross_entropy(at::Tensor logits, const at::Tensor& targets, Index ignore_index,
                         const at::Tensor& scales) {
  if (!has_kernel(logits)) {
    const auto ignored = (targets == ignore_index).unsqueeze(1);
    const auto columns = targets.unsqueeze(1).masked_fill(ignored, 0);
    const auto scores = logits.log_softmax(-1, wide_type(logits));
    auto losses = scores.gather(1, columns).neg_().masked_fill_(ignored, 0).squeeze(1);
    if (!scales.defined()) return losses;
    scores.exp_().scatter_(1, columns, scores.gather(1, columns).sub_(1));
    at::mul_out(logits, scores, scales.unsqueeze(1).masked_fill(ignored, 0));
    return losses;
  }
  auto losses = at::empty({logits.size(0)}, at::kFloat);
  const Rows rows(logits);
  auto* loss = losses.data_ptr<float>();
  const auto* target = targets.const_data_ptr<Index>();
  const float* scale = scales.defined() ? scales.const_data_ptr<float>() : nullptr;
  in_parallel(logits.size(0), logits.size(1), [&, row = row_of(logits)](Index i) {
    loss[i] = kernels::cross_entropy(row, rows[i], target[i] == ignore_index ? -1 : target[i],
                                     scale != nullptr ? scale + i : nullptr);
  });
  return losses;
}

}  // namespace tandem::detail::rows
