// The update's operations from libtorch's own.
#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "kernels/libtorch/operations.h"
#include "kernels/random_bits.h"
#include "schedule/layout.h"

namespace tandem::detail::kernels::libtorch {
namespace {

bool is_bf16(const at::Tensor& x) { return x.scalar_type() == at::kBFloat16; }

/// The numbers that random_bits.h describes, as int64, whose arithmetic wraps around.
at::Tensor random_numbers(std::uint64_t key, std::int64_t first, std::int64_t count,
                          c10::Device device) {
  const auto as_signed = [](std::uint64_t value) { return std::bit_cast<std::int64_t>(value); };
  auto numbers = at::arange(first + 1, first + 1 + count, at::dtype(at::kLong).device(device));
  const auto fold = [&](int shift) -> at::Tensor& {
    // The mask takes out the copies of the sign.
    return numbers.bitwise_xor_(
        numbers.bitwise_right_shift(shift).bitwise_and_(as_signed(~std::uint64_t{0} >> shift)));
  };
  numbers.mul_(as_signed(kKeyStep)).add_(as_signed(key));
  fold(30).mul_(as_signed(0xbf58476d1ce4e5b9));
  fold(27).mul_(as_signed(0x94d049bb133111eb));
  return fold(31);
}

/// From fp32 `values`, which it overwrites.
void store_rounded(const at::Tensor& values, const at::Tensor& numbers, int quarter,
                   const at::Tensor& to) {
  constexpr float kLargestBf16 = 0x1.fep127F;
  constexpr int kNan = 0x7fc00000;
  // The machine is little-endian.
  const auto noise = numbers.view(at::kShort).slice(0, quarter, {}, 4).to(at::kInt);
  noise.bitwise_and_(0xffff).mul_(values.abs() < kLargestBf16);
  const auto bits = values.view(at::kInt).masked_fill_(values.isnan(), kNan).add_(noise);
  to.view(at::kShort).copy_(bits.bitwise_right_shift_(16));
}

/// Runs `update` on fp32 copies of bf16 slices, a piece at a time, and rounds them back.
void update_in_fp32(const UpdateOperands& on,
                    const std::function<void(const UpdateOperands&)>& update) {
  if (!is_bf16(on.weights[0])) return update(on);
  // The CPU's optimizers round what is left after their last whole vector differently.
  constexpr std::int64_t kMultiple = 64;
  const auto length = piece_length(on.divisor);
  for (std::size_t i = 0; i < on.weights.size(); ++i) {
    const auto key = mix_keys(on.step_key, on.origins.at(i).key);
    for (std::int64_t first = 0; first < on.weights[i].numel(); first += length) {
      const auto count = std::min(length, on.weights[i].numel() - first);
      const auto piece = [&](const Tensors& slices) {
        return slices[i].view(-1).narrow(0, first, count);
      };
      const auto widened = [&](const Tensors& slices) {
        if (slices.empty()) return Tensors();
        const auto copy =
            at::zeros({round_up(count, kMultiple)}, on.weights[i].options().dtype(at::kFloat));
        copy.narrow(0, 0, count).copy_(piece(slices));
        return Tensors{copy};
      };
      const UpdateOperands wide{
          .weights = widened(on.weights),
          .gradients = widened(on.gradients),
          .state = {widened(on.state[0]), widened(on.state[1]), widened(on.state[2])},
          .steps = on.steps.empty() ? Tensors() : Tensors{on.steps[i]},
          .divisor = on.divisor,
          .skip = on.skip};
      update(wide);
      const auto numbers =
          random_numbers(key, on.origins[i].first + first, count, on.divisor.device());
      const auto round_back = [&](const Tensors& copy, const Tensors& slices, int tensor) {
        if (!copy.empty())
          store_rounded(copy[0].narrow(0, 0, count), numbers, tensor, piece(slices));
      };
      round_back(wide.weights, on.weights, 0);
      for (const int each : {0, 1, 2}) round_back(wide.state[each], on.state[each], 1 + each);
    }
  }
}

}  // namespace

at::Tensor squared_norm(at::TensorList gradients) {
  const auto& like = gradients[0];
  // The CPU's dot product sums in fp32 from left to right, so it gets short pieces.
  const std::int64_t length = is_bf16(like)   ? piece_length(like)
                              : like.is_cpu() ? 1 << 16
                                              : 1 << 28;
  const auto total = at::zeros({}, like.options().dtype(at::kDouble));
  for (const auto& gradient : gradients) {
    for (const auto& piece : gradient.split(length)) {
      const auto values = is_bf16(piece) ? piece.to(at::kFloat) : piece;
      total.add_(at::dot(values, values));
    }
  }
  return total;
}

void adamw(const UpdateOperands& on, const AdamWSettings& settings) {
  at::_foreach_add_(on.steps, 1 - on.skip);  // the kernel leaves the count to us
  update_in_fp32(on, [&](const UpdateOperands& wide) {
    at::_fused_adamw_(wide.weights, wide.gradients, wide.state[0], wide.state[1], wide.state[2],
                      wide.steps, settings.lr, settings.beta1, settings.beta2,
                      settings.weight_decay, settings.eps, !wide.state[2].empty(), false,
                      on.divisor, on.skip);
  });
}

void sgd(const UpdateOperands& on, const SgdSettings& settings) {
  update_in_fp32(on, [&](const UpdateOperands& wide) {
    at::_fused_sgd_(wide.weights, wide.gradients, wide.state[0], settings.weight_decay,
                    settings.momentum, settings.lr, 0, settings.nesterov, false, false, on.divisor,
                    on.skip);
  });
}

void muon_momentum(const UpdateOperands& on, const SgdSettings& settings) {
  at::_foreach_add_(on.steps, 1 - on.skip);
  const auto skips = on.skip != 0;
  const auto length = piece_length(on.divisor);
  const auto widened = [](const at::Tensor& x) { return is_bf16(x) ? x.to(at::kFloat) : x; };
  for (std::size_t i = 0; i < on.gradients.size(); ++i) {
    for (std::int64_t first = 0; first < on.gradients[i].numel(); first += length) {
      const auto gradient = on.gradients[i].view(-1).slice(0, first, first + length);
      const auto average = on.state[0][i].view(-1).slice(0, first, first + length);
      const auto scaled = widened(gradient) / on.divisor;
      const auto before = widened(average);
      const auto after = at::where(skips, before, before.lerp(scaled, 1 - settings.momentum));
      const auto ahead = settings.nesterov ? scaled.lerp(after, settings.momentum) : after;
      gradient.copy_(at::where(skips, gradient, ahead));
      if (is_bf16(average)) {
        const auto& origin = on.origins.at(i);
        round_to_bf16(after, average, false,
                      {mix_keys(on.step_key, origin.key), origin.first + first, 1});
      } else {
        average.copy_(after);
      }
    }
  }
}

void round_to_bf16(const at::Tensor& from, const at::Tensor& to, bool adds,
                   const RandomBits& bits) {
  const RandomQuarters random(bits);
  const auto length = piece_length(to);
  for (std::int64_t first = 0; first < to.numel(); first += length) {
    const auto piece = to.view(-1).slice(0, first, first + length);
    const auto values =
        from.view(-1).slice(0, first, first + length).to(at::kFloat, false, /*copy=*/true);
    if (adds) values.add_(piece);
    store_rounded(values,
                  random_numbers(random.key, random.first + first, piece.numel(), to.device()),
                  random.quarter, piece);
  }
}

}  // namespace tandem::detail::kernels::libtorch
