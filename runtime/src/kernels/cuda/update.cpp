// From tensors to the launches of update.cu and rounding.cu.
#include <ATen/ATen.h>

#include <cmath>
#include <utility>
#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/slice_list.h"
#include "kernels/random_bits.h"

namespace tandem::detail::kernels::gpu {
namespace {

ListedSlices<cuda::Slice> list_slices(const UpdateOperands& on) {
  const auto& like = on.gradients[0];
  const bool rounds = !on.weights.empty() && like.scalar_type() == at::kBFloat16;
  std::vector<cuda::Slice> slices;
  slices.reserve(on.gradients.size());
  for (std::size_t i = 0; i < on.gradients.size(); ++i) {
    const auto of = [&](const Tensors& all) -> void* {
      if (all.empty()) return nullptr;
      TORCH_INTERNAL_ASSERT(all[i].dtype() == like.dtype());
      return all[i].data_ptr();
    };
    const auto origin = rounds ? on.origins.at(i) : SliceOrigin();
    slices.push_back({.gradients = of(on.gradients),
                      .weights = of(on.weights),
                      .state = {of(on.state[0]), of(on.state[1]), of(on.state[2])},
                      .step = on.steps.empty() ? nullptr : on.steps[i].data_ptr<float>(),
                      .count = on.gradients[i].numel(),
                      .key = origin.key,
                      .first = origin.first});
  }
  return {std::move(slices), like.device()};
}

cuda::UpdateArguments update_arguments(const cuda::Slices& slices, const UpdateOperands& on) {
  return {slices, on.divisor.const_data_ptr<float>(), on.skip.const_data_ptr<float>(), on.step_key};
}

void count_step(const cuda::UpdateArguments& update, const UpdateOperands& on) {
  launch({"update", "count_step"}, on.divisor, {divide_up(update.slices.count, kWarp), 1, kWarp},
         update);
}

float single(double value) { return static_cast<float>(value); }

}  // namespace

at::Tensor squared_norm(at::TensorList gradients) {
  const auto& like = gradients[0];
  const auto slices = list_slices({.gradients = gradients.vec()});
  const auto parts = at::empty({slices.chunks()}, like.options().dtype(at::kFloat));
  auto total = at::empty({}, like.options().dtype(at::kDouble));
  launch({"update", "squares"}, like, slices.grid(),
         cuda::SquaresArguments{slices.list(), address<float>(parts)});
  launch({"update", "total"}, parts, {1, 1, kMostThreads},
         cuda::TotalArguments{address<float>(parts), address<double>(total), slices.chunks()});
  return total;
}

void adamw(const UpdateOperands& on, const AdamWSettings& settings) {
  const auto slices = list_slices(on);
  const auto update = update_arguments(slices.list(), on);
  const auto beta = [](double value) {
    return cuda::Beta{single(value), single(1 - value), single(std::log(value))};
  };
  count_step(update, on);
  launch(
      {"update", "adamw"}, on.weights[0], slices.grid(),
      cuda::AdamWArguments{update, beta(settings.beta1), beta(settings.beta2), single(settings.lr),
                           single(settings.eps), single(settings.lr * settings.weight_decay)});
}

void sgd(const UpdateOperands& on, const SgdSettings& settings) {
  const auto slices = list_slices(on);
  launch({"update", "sgd"}, on.weights[0], slices.grid(),
         cuda::SgdArguments{update_arguments(slices.list(), on), single(settings.lr),
                            single(settings.momentum), single(settings.weight_decay),
                            settings.nesterov});
}

void muon_momentum(const UpdateOperands& on, const SgdSettings& settings) {
  const auto slices = list_slices(on);
  const auto update = update_arguments(slices.list(), on);
  count_step(update, on);
  launch({"update", "muon_momentum"}, on.gradients[0], slices.grid(),
         cuda::SgdArguments{update, 0, single(settings.momentum), 0, settings.nesterov});
}

void round_to_bf16(const at::Tensor& from, const at::Tensor& to, bool adds,
                   const RandomBits& bits) {
  const RandomQuarters random(bits);
  launch({"rounding", "round_to_bf16"}, to, {divide_up(to.numel(), cuda::kChunk), 1, kUsualThreads},
         cuda::RoundArguments{address(from), address(to), to.numel(), random.key, random.first,
                              random.quarter, from.scalar_type() == at::kFloat, adds});
}

}  // namespace tandem::detail::kernels::gpu
