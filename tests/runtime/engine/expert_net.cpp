#include "runtime/engine/expert_net.h"

#include <torch/utils.h>

#include "io/divisors.h"
#include "tandem/expert_weights.h"

namespace tandem::test {

std::int64_t first_expert(const Tensor& weight) {
  const auto group = expert_group(weight);
  return group ? group->rank() * weight.size(0) : 0;
}

void add_experts(LayerImpl& layer) {
  mark_experts(layer.add("experts", {expert_count(), kWidth, kWidth}));
  mark_experts(layer.add("expert_bias", {expert_count(), kWidth}));
}

Tensor mix_experts(LayerImpl& layer, const Tensor& x, const Tensor& active) {
  const auto experts = layer["experts"];
  const auto bias = layer["expert_bias"];
  const auto group = expert_group(experts);
  const auto rows = group ? all_to_all(*group, x.repeat({group->size(), 1})) : x;
  auto sum = rows * 0;
  for (std::int64_t own = 0; own < experts.size(0); ++own) {
    const auto number = first_expert(experts) + own;
    if (active.defined() && !active[number].item<bool>()) continue;
    sum = sum + (torch::linear(rows, experts[own], bias[own]).tanh() / (number + 2));
  }
  return x + (group ? all_to_all(*group, sum).view({group->size(), -1, kWidth}).sum(0) : sum);
}

Layer expert_layer() {
  auto layer = dense_layer([](LayerImpl& self, const Tensors& in) {
    return Tensors{mix_experts(self, dense(self, in[0]), in.size() > 1 ? in[1] : Tensor())};
  });
  add_experts(*layer);
  return layer;
}

void with_experts(Net& net) {
  net.add("head", {kWidth, kWidth});
  add_experts(net);
  net.push(expert_layer());
  net.push(dense_layer());
  net.push(expert_layer(), /*recompute=*/true);
}

Tensor experts_loss(Net& net) {
  return score(mix_experts(net, net.through(net.input()).mm(net["head"])));
}

void through_experts(const Pass& pass) { pass.backward(experts_loss(pass.net), 1 + pass.rank); }

void for_expert_sizes(EngineOptions options, const std::function<void(const EngineOptions&)>& test,
                      int least) {
  for (const int shard_size : detail::divisors_of(world().size())) {
    for (const int expert_size : detail::divisors_of(shard_size)) {
      if (expert_size < least) continue;
      SCOPED_TRACE(detail::concat("shard size ", shard_size, ", expert size ", expert_size));
      options.shard_size = shard_size;
      options.expert_size = expert_size;
      test(options);
    }
  }
}

}  // namespace tandem::test
