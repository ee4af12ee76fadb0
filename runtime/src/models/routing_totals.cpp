#include "models/routing_totals.h"

#include <torch/types.h>

#include <utility>

#include "tandem/collectives.h"

namespace tandem::models {

const at::Tensor& RoutingTotals::sums(at::Device device) {
  if (!sums_.defined())
    sums_ = torch::zeros({counters_ + 2}, at::device(device).dtype(at::kDouble));
  return sums_;
}

void RoutingTotals::add_load(const at::Tensor& load) {
  sums(load.device()).narrow(0, 0, counters_).add_(load.flatten());
}

void RoutingTotals::add_aux_loss(const at::Tensor& sum, const at::Tensor& count) {
  const auto& all = sums(sum.device());
  all[counters_].add_(sum.detach());
  all[counters_ + 1].add_(count.detach());
}

RoutingMetrics RoutingTotals::take(World& world, bool has_aux_loss) {
  sums(tandem::device(world));
  const auto all = std::exchange(sums_, {});
  all_reduce(world, all);
  const auto load = all.narrow(0, 0, counters_);
  const auto [least, most] = (load / load.mean()).aminmax();
  return {.aux_loss = has_aux_loss ? all[counters_] / all[counters_ + 1] : at::Tensor(),
          .expert_load_max = most,
          .expert_load_min = least};
}

}  // namespace tandem::models
