// Runs the loops of loops.h over a tensor's rows, on libtorch's threads.
#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/parallel.h"
#include "kernels/libtorch/operations.h"
#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace cpu {
namespace {

using Index = std::int64_t;
using libtorch::with_amax;

loops::Row row_of(const at::Tensor& x) { return {x.scalar_type() == at::kBFloat16, x.size(-1)}; }

Index count_rows(const at::Tensor& x) { return x.numel() / std::max<Index>(x.size(-1), 1); }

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
  const Index grain = 1 + (kWorthAThread / std::max<Index>(elements_each, 1));
  in_parallel_ranges(tasks, grain, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) task(i);
  });
}

at::Tensor norm(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum,
                const at::Tensor& amax) {
  auto x = branch.defined() ? sum : in.x;
  if (branch.defined()) at::add_out(x, in.x, branch);
  const auto gain = in.gain.contiguous();
  const Rows from(x), to(at::empty(x.sizes(), x.options()));
  in_parallel(count_rows(x), x.size(-1), [&, row = row_of(x)](Index i) {
    loops::norm(row, from[i], {gain.const_data_ptr(), static_cast<float>(in.gain_offset)},
                static_cast<float>(in.eps), to[i]);
  });
  return with_amax(to.tensor(), amax);
}

InputGradient norm_backward(const NormOperands& in, const at::Tensor& dy,
                            const at::Tensor& d_stream, const Destination& d_gain, bool recomputes,
                            const at::Tensor& amax) {
  // The gain's gradient is summed in fixed blocks, so that threads do not change it.
  constexpr Index kBlock = 64;
  const auto& x = in.x;
  const Index count = count_rows(x);
  const Index blocks = (count + kBlock - 1) / kBlock;
  const auto gain = in.gain.contiguous();
  const Rows from(x), gradient(dy), dx(at::empty(x.sizes(), x.options()));
  const Rows sums(at::zeros({blocks, x.size(-1)}, at::kFloat));
  in_parallel(blocks, kBlock * x.size(-1), [&, row = row_of(x)](Index block) {
    for (Index i = block * kBlock; i < std::min(count, (block + 1) * kBlock); ++i) {
      loops::norm_backward(row, from[i],
                           {gain.const_data_ptr(), static_cast<float>(in.gain_offset)},
                           static_cast<float>(in.eps), gradient[i], recomputes, dx[i],
                           static_cast<float*>(sums[block]));
    }
  });
  deliver(sums.tensor().sum(0), d_gain);
  if (d_stream.defined()) dx.tensor().add_(d_stream);
  return {with_amax(dx.tensor(), amax), recomputes ? gradient.tensor() : at::Tensor()};
}

template <loops::Activation kActivation>
at::Tensor gate(const at::Tensor& x, const at::Tensor& amax) {
  const auto half = x.tensor_split(2, -1)[0];
  const Rows from(x), to(at::empty(half.sizes(), x.options()));
  in_parallel(count_rows(x), x.size(-1),
              [&, row = row_of(half)](Index i) { loops::gate(row, kActivation, from[i], to[i]); });
  return with_amax(to.tensor(), amax);
}

template <loops::Activation kActivation>
InputGradient gate_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                            const at::Tensor& amax) {
  const Rows from(x), gradient(dy), dx(at::empty(x.sizes(), x.options()));
  in_parallel(count_rows(x), x.size(-1), [&, row = row_of(dy)](Index i) {
    loops::gate_backward(row, kActivation, from[i], gradient[i], recomputes, dx[i]);
  });
  return {with_amax(dx.tensor(), amax), recomputes ? gradient.tensor() : at::Tensor()};
}

void rotate(const at::Tensor& x, const Rows& cosines, const Rows& sines, bool backward,
            const at::Tensor& y) {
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
  const Index heads = x.size(1);
  const Index length = x.size(2);
  const auto& table = cosines.tensor();
  const Index table_rows = count_rows(table);
  const Index turned = table.size(-1) * x.element_size();
  const Index rest = (x.size(3) * x.element_size()) - turned;
  in_parallel(x.size(0) * length, heads * x.size(3), [&, row = row_of(table)](Index token) {
    const Index batch = token / length;
    const Index position = token % length;
    const Index entry = token % table_rows;
    for (Index head = 0; head < heads; ++head) {
      const auto* source = from(batch, head, position);
      auto* result = to(batch, head, position);
      loops::rotate(row, source, cosines[entry], sines[entry], backward, result);
      if (rest > 0) std::memcpy(result + turned, source + turned, rest);
    }
  });
}

void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to, const at::Tensor& amax) {
  for (std::size_t part = 0; part < from.size(); ++part) {
    if (part < 2 && cos.defined()) {
      rotate(from[part], Rows(cos), Rows(sin), backward, to[part]);
    } else {
      to[part].copy_(from[part]);
    }
    libtorch::raise_amax(to[part], amax);
  }
}

Tensors qk_norm(const QkNormOperands& in) { return qk_norm_in_steps(cpu_table(), in); }

at::Tensor qk_norm_backward(const QkNormOperands& in, at::TensorList gradients,
                            const std::array<Destination, 2>& d_gains, const at::Tensor& amax) {
  return qk_norm_backward_in_steps(cpu_table(), in, gradients, d_gains, amax);
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, Index ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses,
                   const LogitTransform& transform) {
  auto* first = static_cast<std::byte*>(logits.data_ptr());
  const Index stride = logits.stride(0) * logits.element_size();
  auto* loss = losses.data_ptr<float>();
  const auto* target = targets.const_data_ptr<Index>();
  const float* scale = scales.defined() ? scales.const_data_ptr<float>() : nullptr;
  in_parallel(logits.size(0), logits.size(1), [&, row = row_of(logits)](Index i) {
    loss[i] = loops::cross_entropy(
        row, first + (i * stride), target[i] == ignore_index ? -1 : target[i],
        scale != nullptr ? scale + i : nullptr,
        {static_cast<float>(transform.scale), static_cast<float>(transform.cap)});
  });
}

at::Tensor dispatch(const at::Tensor& x, const at::Tensor& rows, Index count) {
  const Rows from(x), to(at::empty({count, x.size(1)}, x.options()));
  const auto of_tokens = rows.accessor<int, 2>();
  const auto bytes = x.size(1) * x.element_size();
  in_parallel(x.size(0), rows.size(1) * x.size(1), [&](Index token) {
    for (Index place = 0; place < of_tokens.size(1); ++place) {
      if (const int row = of_tokens[token][place]; row >= 0)
        std::memcpy(to[row], from[token], bytes);
    }
  });
  return to.tensor();
}

at::Tensor combine(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& base) {
  const Rows from(x), to(at::empty({rows.size(0), x.size(1)}, x.options()));
  const Rows first(base.defined() ? base : x);
  const auto of_tokens = rows.accessor<int, 2>();
  in_parallel(rows.size(0), rows.size(1) * x.size(1), [&, format = row_of(x)](Index token) {
    std::vector<float> sum(format.width);
    if (base.defined()) loops::add_to_sum(format, first[token], sum.data());
    for (Index place = 0; place < of_tokens.size(1); ++place) {
      if (const int row = of_tokens[token][place]; row >= 0)
        loops::add_to_sum(format, from[row], sum.data());
    }
    loops::store_sum(format, sum.data(), to[token]);
  });
  return to.tensor();
}

loops::Activation activation_of(const ExpertGateOperands& in) {
  return in.gelu ? loops::Activation::kGelu : loops::Activation::kSilu;
}

at::Tensor expert_gate(const ExpertGateOperands& in) {
  const auto& x = in.gate_and_up;
  const Rows from(x), to(at::empty({x.size(0), x.size(1) / 2}, x.options()));
  const auto* weights = in.weights.const_data_ptr<float>();
  const auto* choices = in.choices.const_data_ptr<int>();
  in_parallel(x.size(0), x.size(1), [&, row = row_of(to.tensor())](Index i) {
    loops::weighted_gate(row, activation_of(in), from[i], weights[choices[i]], to[i]);
  });
  return to.tensor();
}

at::Tensor expert_gate_backward(const ExpertGateOperands& in, const at::Tensor& dy,
                                const at::Tensor& d_weights) {
  const auto& x = in.gate_and_up;
  const Rows from(x), gradient(dy), dx(at::empty(x.sizes(), x.options()));
  const auto* weights = in.weights.const_data_ptr<float>();
  const auto* choices = in.choices.const_data_ptr<int>();
  auto* of_weights = d_weights.data_ptr<float>();
  in_parallel(x.size(0), x.size(1), [&, row = row_of(dy)](Index i) {
    of_weights[choices[i]] = loops::weighted_gate_backward(row, activation_of(in), from[i],
                                                           weights[choices[i]], gradient[i], dx[i]);
  });
  return dx.tensor();
}

}  // namespace
}  // namespace cpu

const Table& cpu_table() {
  using enum loops::Activation;
  const auto& stock = libtorch_table();
  static const Table table = {cpu::norm,
                              cpu::norm_backward,
                              cpu::gate<kSilu>,
                              cpu::gate_backward<kSilu>,
                              cpu::gate<kGelu>,
                              cpu::gate_backward<kGelu>,
                              cpu::rotary,
                              cpu::qk_norm,
                              cpu::qk_norm_backward,
                              cpu::cross_entropy,
                              stock.squared_norm,
                              stock.adamw,
                              stock.sgd,
                              stock.muon_momentum,
                              stock.round_to_bf16,
                              stock.raise_amax,
                              stock.to_fp8,
                              stock.transpose_fp8,
                              stock.raise_amaxes,
                              stock.slices_to_fp8,
                              stock.route,
                              stock.route_backward,
                              stock.sort_choices,
                              cpu::dispatch,
                              cpu::combine,
                              cpu::expert_gate,
                              cpu::expert_gate_backward,
                              stock.store_expert_gradient};
  return table;
}

}  // namespace tandem::detail::kernels
