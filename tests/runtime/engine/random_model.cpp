#include "runtime/engine/random_model.h"

#include <torch/utils.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "tandem/experts.h"
#include "tandem/freeze.h"
#include "tandem/nn.h"

// Every layer takes rows, whether to take its branch, and the length of the whole sequence. It
// returns rows, and a loss.
namespace tandem::test {
namespace {

// A residual layer of random width, with a second output, an optional branch, and perhaps dropout.
Layer random_layer(Dice& dice, bool may_drop) {
  if (dice.one_in(8)) {
    return make_layer(
        [](LayerImpl&, const Tensors& in) { return Tensors{in[0].sin(), in[0].square().sum()}; });
  }
  const double dropout = dice.one_in(3) && may_drop ? 0.3 : 0;
  auto layer = make_layer([dropout](LayerImpl& self, const Tensors& in) {
    const auto hidden =
        torch::dropout(torch::linear(in[0], self["up"], self["bias"]).tanh(), dropout, true);
    const auto y = in[0] + (hidden.mm(self["down"]) / 3);
    return Tensors{in[1].item<bool>() ? y + (y.sin() * self["branch"]) : y, score(hidden)};
  });
  const int hidden = 2 + dice.below(30);
  layer->add("up", {hidden, kWidth});
  layer->add("bias", {hidden});
  layer->add("branch", {kWidth});
  const auto down = dice.one_in(5) ? (*layer)["up"] : torch::randn({hidden, kWidth}) * 0.3;
  layer->register_parameter("down", down);
  return layer;
}

// The fused kernels take a width of 16, and not 17. Experts are quadratic in their input, so
// without the tanh repeated calls would blow it up.
Layer random_expert_layer(Dice& dice, bool sharded) {
  const auto width = kWidth - dice.below(2);
  const int count = world().size() * ((world().size() < 3 ? 3 : 1) + dice.below(2));
  const nn::ExpertOptions options{.top_k = 2, .normalizes = dice.one_in(2)};
  const nn::Experts experts(width, 8, count, options);
  auto layer = make_layer([=, experts = experts.ptr()](LayerImpl&, const Tensors& in) {
    const auto result = (sharded ? nn::experts : nn::plain_experts)(
        in[0].narrow(1, 0, width).tanh(), experts->weights(), options);
    return Tensors{in[0] + torch::pad(result.output, {0, kWidth - width}),
                   score(result.router_logits)};
  });
  layer->register_module("sparse", experts);
  return layer;
}

Layer random_attention_layer(Dice& dice, bool sharded, int context_size) {
  constexpr std::int64_t kHead = 8;
  const std::int64_t heads = std::int64_t{context_size} * (1 + dice.below(2));
  const std::int64_t key_heads = dice.one_in(2) ? 1 : heads;
  const std::int64_t window = dice.one_in(3) ? 3 : 0;
  std::optional<ProcessGroup> group;
  if (sharded) group.emplace(world(), context_size);
  auto layer = make_layer([=](LayerImpl& self, const Tensors& in) {
    const auto parts = torch::linear(in[0].tanh(), self["qkv"])
                           .view({1, in[0].size(0), -1, kHead})
                           .transpose(1, 2)
                           .split_with_sizes({heads, key_heads, key_heads}, 1);
    nn::AttentionOptions options{.window = window};
    if (group) options.split = SequenceSplit{*group, in[2].item<std::int64_t>()};
    const auto mixed = nn::attention(parts[0], parts[1], parts[2], options)[0].transpose(0, 1);
    return Tensors{in[0] + (torch::linear(mixed.flatten(1), self["out"]) / 3), score(mixed)};
  });
  layer->add("qkv", {(heads + (2 * key_heads)) * kHead, kWidth});
  layer->add("out", {kWidth, heads * kHead});
  return layer;
}

// None, some or all of a layer's parameters.
void freeze_for_good(const LayerImpl& layer, Dice& dice) {
  const int mode = dice.below(3);
  for (const auto& parameter : layer.parameters()) {
    if (mode == 2 || (mode == 1 && dice.one_in(2))) freeze(parameter);
  }
}

// `shared` decides what all ranks must do alike, and `own` what those of one sequence must.
Tensor random_loss(const Pass& pass, int context_size, Dice& shared, Dice& own) {
  Net& net = pass.net;
  std::vector<int> order(shared.one_in(2) ? net.size() : 1 + shared.below(net.size() + 2));
  std::iota(order.begin(), order.end(), 0);
  if (std::ssize(order) != net.size())
    std::ranges::generate(order, [&] { return shared.below(net.size()); });

  const bool splits = context_size > 1;
  const std::int64_t length = 1 + own.below(5 * context_size);
  const auto part_length = (length + context_size - 1) / context_size;
  const auto begin = std::min(length, (pass.rank % context_size) * part_length);
  const auto end = std::min(length, begin + part_length);
  const bool has_part = splits && net.is_sharded();
  if (splits) torch::manual_seed(own.below(1 << 30));
  auto input = net.input(length);
  if (has_part)
    input = torch::pad(input.slice(0, begin, end), {0, 0, 0, part_length - (end - begin)});

  Tensors states = {input.mm(net["entry"])};
  Tensors losses;
  for (const int index : order) {
    // Whether a call has a gate must not depend on the rank, as it would if only its branch
    // trained.
    const auto parameters = net.layer(index).named_parameters();
    const bool free_choice = parameters.contains("up") && parameters["up"].requires_grad();
    const auto branches = torch::tensor((free_choice ? own : shared).one_in(2));
    const auto out = net.call(index, {states.back(), branches, torch::tensor(length)});
    if (shared.one_in(4) && !splits) losses.push_back(out[1]);
    if (shared.one_in(6)) continue;  // thrown away, or used for its second output alone
    states.push_back(
        shared.one_in(4) ? out[0] + states[shared.below(static_cast<int>(states.size()))] : out[0]);
  }
  const auto counted = states.back().narrow(0, has_part ? 0 : begin, end - begin);
  losses.push_back(score(counted.mm(net["exit"])));
  return torch::stack(losses).sum();
}

}  // namespace

void freeze_at_random(Net& net, Dice dice) {
  for (int i = 0; i < net.size(); ++i) {
    const int mode = dice.below(5);
    for (const auto& parameter : net.layer(i).parameters()) {
      const bool trains = mode > 1 || (mode == 1 && dice.one_in(2));
      parameter.set_requires_grad(trains && !is_frozen(parameter));
    }
  }
  net["entry"].set_requires_grad(dice.one_in(2) && !is_frozen(net["entry"]));
}

void random_pass(const Pass& pass, std::uint64_t seed, const ModelKind& kind) {
  Dice shared(seed + (100 * pass.step) + pass.micro);
  Dice own(shared.below(1 << 30) + (pass.rank / kind.context_size));
  Tensors losses;
  for (int count = shared.one_in(3) ? 2 : 1; count > 0; --count)
    losses.push_back(random_loss(pass, kind.context_size, shared, own));
  if (shared.one_in(4)) {
    const torch::NoGradGuard evaluation;
    random_loss(pass, kind.context_size, shared, own);
  }
  if (shared.one_in(2)) losses = {torch::stack(losses).sum()};
  if (shared.one_in(2)) std::ranges::reverse(losses);
  for (const auto& loss : losses) pass.backward(loss, 1 + own.below(9));
}

void build_at_random(Net& net, std::uint64_t seed, const ModelKind& kind) {
  Dice dice(seed + 1);
  Dice frost(~(seed + 1));
  Dice extras(seed + 500);
  const bool freezes = frost.one_in(2);
  const bool splits = kind.context_size > 1;
  const auto push = [&](const Layer& layer, Dice& chooser) {
    if (freezes) freeze_for_good(*layer, frost);
    net.push(layer, chooser.one_in(2));
  };
  net.add("entry", {kWidth, kWidth});
  if (freezes) freeze_for_good(net, frost);
  net.add("exit", {kWidth, 1 + dice.below(9)});
  // These layers round otherwise than the reference's, and every later layer magnifies that.
  const int most = splits || kind.has_experts ? 3 : 7;
  for (int count = 1 + dice.below(most); count > 0; --count) {
    if (splits && (count == 1 || extras.one_in(5)))
      push(random_attention_layer(extras, net.is_sharded(), kind.context_size), extras);
    if (kind.has_experts && (count == 1 || extras.one_in(5)))
      push(random_expert_layer(extras, net.is_sharded()), extras);
    push(random_layer(dice, !splits), dice);
  }
  if (!kind.has_matrix) return;
  net.push(dense_layer(
      [](LayerImpl& self, const Tensors& in) { return Tensors{dense(self, in[0]), in[0].sum()}; }));
}

}  // namespace tandem::test
