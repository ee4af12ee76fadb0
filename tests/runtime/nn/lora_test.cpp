// Adapters in the fused layers, and the call that adds them to a model.
#include "tandem/lora.h"

#include <ATen/CPUGeneratorImpl.h>

#include "engine/hooks.h"
#include "runtime/nn/fused.h"
#include "runtime/nn/plain.h"
#include "support/libtorch_calls.h"
#include "support/tensor_memory.h"
#include "tandem/freeze.h"

namespace tandem::test {
namespace {

TEST_P(Fused, EveryProductTakesAnAdapter) {
  const auto layer = [](const Tensors& in) { return nn::Affine{in[1], {}, in[2], in[3], 0.75}; };
  for (const auto& shape : Shapes{{13}, {2, 5, 13}, {0, 13}}) {
    expect_same(
        {shape, {7, 13}, {3, 13}, {7, 3}}, [&](auto& in) { return nn::linear(in[0], layer(in)); },
        [&](auto& in) { return plain::linear(in[0], layer(in)); });
  }
  const Shapes gated = {{2, 5, 26}, {7, 13}, {3, 13}, {7, 3}};
  expect_same(
      gated, [&](auto& in) { return nn::swiglu_linear(in[0], layer(in)); },
      [&](auto& in) { return plain::linear(plain::swiglu(in[0]), layer(in)); });
  expect_same(
      gated, [&](auto& in) { return nn::geglu_linear(in[0], layer(in)); },
      [&](auto& in) { return plain::linear(plain::geglu(in[0]), layer(in)); });
  expect_same(
      {{2, 5, 13}, {7, 13}, {3, 13}, {7, 3}, {13}, {2, 5, 13}},
      [&](auto& in) {
        const auto [stream, y] = nn::add_norm_linear(in[0], in[5], in[4], 0.1, {layer(in)});
        return torch::cat({stream, y}, -1);
      },
      [&](auto& in) {
        const auto stream = in[0] + in[5];
        return torch::cat({stream, plain::linear(plain::norm(stream, in[4], 0.1), layer(in))}, -1);
      });
}

// Some processors multiply these sizes by tiles.
TEST_P(Fused, JoinedLayersMayDifferInRankScaleAndBiasAndLackAnAdapter) {
  for (const bool all_alike : {true, false}) {
    const auto layers = [&](const Tensors& in) {
      const auto rows = in[2].split_with_sizes({20, 17});
      std::vector<nn::Affine> all = {{rows[0], {}, in[3], in[4], 0.5},
                                     {rows[1], {}, in[5], in[6], all_alike ? 0.5 : 1}};
      all.insert(all.begin() + 1, all_alike ? all[0] : nn::Affine{rows[1], in[6].select(1, 0)});
      return all;
    };
    expect_same(
        {{19, 21}, {21}, {37, 21}, {16, 21}, {20, 16}, {3, 21}, {17, 3}},
        [&](auto& in) { return nn::norm_linear(in[0], in[1], 0.1, layers(in)); },
        [&](auto& in) { return plain::joined(plain::norm(in[0], in[1], 0.1), layers(in)); });
  }
}

TEST(Lora, AFrozenBaseTakesOneProductEachWayAndKeepsOnlyThinResults) {
  constexpr std::int64_t kTokens = 12, kInputs = 256, kRank = 2;
  const auto x = on_device(torch::randn({kTokens, kInputs})).requires_grad_();
  const auto gain = on_device(torch::ones({kInputs}));
  std::vector<nn::Affine> layers;
  for (const auto& weight : on_device(torch::randn({3 * 64, kInputs})).chunk(3)) {
    layers.push_back({weight,
                      {},
                      on_device(torch::randn({kRank, kInputs})).requires_grad_(),
                      on_device(torch::randn({64, kRank})).requires_grad_(),
                      2});
  }
  auto y = nn::norm_linear(x, gain, 0.1, layers);
  y.reset();
  const auto memory = measure_device_tensors([&] { y = nn::norm_linear(x, gain, 0.1, layers); });
  EXPECT_LE(memory.kept, (4 * kTokens * 3 * (64 + kRank)) + room_for_scalars());
  if (!x.is_cpu()) return;  // a GPU's backward runs on another thread
  auto calls = libtorch_calls([&] { nn::norm_linear(x, gain, 0.1, layers).sum().backward(); });
  // Forward: the A matrices, each B, the base. Backward: each B twice, the A matrices twice, the
  // base.
  EXPECT_EQ(calls["aten::mm"] + calls["aten::addmm_"], (1 + 3 + 1) + (6 + 2 + 1));
}

/// It hands its layers' tensors on, and knows nothing of adapters.
struct TunedBlock : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    const auto both =
        nn::norm_linear(x, norm->weight, 0.1, {{q_proj->weight, q_proj->bias}, {k_proj->weight}});
    return x + mlp(out(both.tanh()));
  }

  nn::RMSNorm norm = register_module("norm", nn::RMSNorm(kWidth));
  nn::Linear q_proj = register_module("q_proj", nn::Linear(kWidth, 6));
  std::shared_ptr<nn::LinearWeights> k_proj =
      register_module("k_proj", std::make_shared<nn::LinearWeights>(torch::randn({5, kWidth}) / 4));
  nn::Linear out = register_module("out", nn::Linear(11, kWidth));
  nn::SwiGLU mlp = register_module("mlp", nn::SwiGLU(kWidth, 64));
};

struct TunedModel : torch::nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(9, kWidth));
  std::shared_ptr<TunedBlock> first = register_module("first", std::make_shared<TunedBlock>());
  std::shared_ptr<TunedBlock> second = register_module("second", std::make_shared<TunedBlock>());
};

std::vector<std::string> adapted_names(const torch::nn::Module& model) {
  std::vector<std::string> names;
  for (const auto& each : nn::adapted_layers(model)) names.push_back(each.name);
  return names;
}

void draw_b_matrices(const torch::nn::Module& model) {
  const torch::NoGradGuard no_grad;
  for (const auto& each : nn::adapted_layers(model))
    each.layer.lora_b.copy_(torch::randn(each.layer.lora_b.sizes()) * 0.3);
}

TEST(Lora, StartsAsTheBaseAndThenComputesWithTheMergedWeights) {
  torch::manual_seed(0);
  TunedBlock model;
  torch::manual_seed(0);
  TunedBlock merged;
  const auto x = torch::randn({4, kWidth});
  const auto state = at::detail::getDefaultCPUGenerator().get_state();
  nn::add_lora(model, {.rank = 3, .alpha = 1.5});
  EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
  EXPECT_THAT(adapted_names(model), testing::ElementsAre("q_proj", "k_proj", "mlp.gate_proj",
                                                         "mlp.up_proj", "mlp.down_proj"));
  EXPECT_LE(relative_error(model.forward(x), merged.forward(x)), 1e-6);

  draw_b_matrices(model);
  const auto own = model.named_parameters();
  for (const auto& name : adapted_names(model)) {
    merged.named_parameters()[name + ".weight"].detach().add_(
        own[name + ".lora_B.weight"].mm(own[name + ".lora_A.weight"]).detach(), 0.5);
  }
  EXPECT_LE(relative_error(model.forward(x), merged.forward(x)), 1e-6);
  score(model.forward(x)).backward();
  score(merged.forward(x)).backward();
  for (const auto& name : adapted_names(model)) {
    const auto whole = merged.named_parameters()[name + ".weight"].grad() * 0.5;
    const auto a = own[name + ".lora_A.weight"], b = own[name + ".lora_B.weight"];
    EXPECT_LE(relative_error(a.grad(), b.t().mm(whole)), 1e-5) << name;
    EXPECT_LE(relative_error(b.grad(), whole.mm(a.t())), 1e-5) << name;
  }
  for (const auto& each : own)
    EXPECT_EQ(is_frozen(*each), each.key().find("lora_") == std::string::npos) << each.key();
}

TEST(Lora, ADependsOnlyOnTheSeedAndTheNameAndIsDrawnAsPeftDrawsIt) {
  const auto a_of = [](const char* name, std::int64_t seed) {
    const nn::Linear layer(400, 3);
    nn::add_lora_to_unit(*layer.ptr(), name, {.rank = 25, .seed = seed});
    const auto adapted = nn::with_adapter({layer->weight});
    EXPECT_EQ(adapted.lora_scale, 2);
    return adapted.lora_a;
  };
  const auto a = a_of("a.q_proj", 1);
  EXPECT_TRUE(a.equal(a_of("a.q_proj", 1)));
  EXPECT_FALSE(a.equal(a_of("a.q_proj", 2)) || a.equal(a_of("b.q_proj", 1)));
  EXPECT_NEAR(a.max().item<double>(), 1.0 / 20, 1e-4);
  EXPECT_NEAR(a.min().item<double>(), -1.0 / 20, 1e-4);
  EXPECT_NEAR(a.std().item<double>(), 1 / (20 * std::sqrt(3)), 1e-3);
}

TEST(Lora, ABlocksNameStandsForItsLinearLayers) {
  TunedModel model;
  nn::add_lora(model, {.targets = {"first", "up_proj"}});
  EXPECT_THAT(
      adapted_names(model),
      testing::ElementsAre("first.q_proj", "first.k_proj", "first.out", "first.mlp.gate_proj",
                           "first.mlp.up_proj", "first.mlp.down_proj", "second.mlp.up_proj"));
}

TEST(Lora, ACloneHasAdaptersOfItsOwn) {
  nn::SwiGLU original(6, 5);
  nn::add_lora(*original, {.rank = 2});
  draw_b_matrices(*original);
  nn::SwiGLU copy(std::dynamic_pointer_cast<nn::SwiGLUImpl>(original->clone()));
  const auto x = torch::randn({3, 6});
  EXPECT_TRUE(copy(x).equal(original(x)));
  copy(x).sum().backward();
  for (const auto& each : copy->named_parameters()) {
    EXPECT_EQ(each->grad().defined(), each.key().find("lora_") != std::string::npos) << each.key();
    EXPECT_FALSE(original->named_parameters()[each.key()].grad().defined()) << each.key();
  }
}

// The twin runs the same modules without an engine. No block's input needs a gradient at first.
TEST(Lora, UnitsMatchTheWholeModelWithRecomputeAndAnAdaptedHead) {
  const nn::LoraOptions lora{.rank = 3, .alpha = 2, .targets = {"*_proj", "head"}};
  const auto build = [&](Net& net) {
    net.add("table", {9, kWidth});
    for (int i = 0; i < 3; ++i) {
      const auto block = std::make_shared<TunedBlock>();
      const auto layer = make_layer(
          [block](LayerImpl&, const Tensors& in) { return Tensors{block->forward(in[0])}; });
      layer->register_module("block", block);
      nn::add_lora_to_unit(*layer, "layer" + std::to_string(i), lora);
      draw_b_matrices(*layer);
      net.push(layer);
    }
    const auto head = net.register_module("head", nn::Linear(kWidth, 9));
    nn::add_lora(net, lora);
    draw_b_matrices(*head);
  };
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    for (const bool recompute : {false, true}) {
      SCOPED_TRACE(detail::concat(dtype, recompute ? ", recomputed" : ""));
      Twins twins(build, {.engine = {.compute_dtype = dtype},
                          .recompute = recompute,
                          .tolerance = dtype == torch::kFloat ? 1e-5 : 0x1p-5});
      EXPECT_EQ(twins.engine.parameters().size(), 2 * ((3 * 5) + 1));
      const auto run = [&](const Pass& pass) {
        const auto ids = on_device(torch::randint(9, {2, 5}));
        const auto hidden = pass.net.through(nn::embedding(pass.net["table"], ids));
        const nn::Affine head{pass.net["head.weight"], pass.net["head.bias"]};
        const auto targets = ids.masked_fill(ids < 3, -100);
        if (!detail::owner_of(head.weight))
          return pass.backward(nn::linear_cross_entropy(hidden, head, targets).sum(), 10);
        nn::DeferredLoss loss;
        loss.add_cross_entropy(hidden, head, targets, {}, {.chunk_tokens = 4});
        loss.backward(twins.engine, 10);
      };
      twins.train(run, 2);
    }
  }
}

TEST(Lora, WhatWouldIgnoreAnAdapterIsRefusedAndNothingChanges) {
  TunedModel model;
  model.register_module("stock", torch::nn::Linear(3, 3));
  model.register_module("head", std::make_shared<nn::LinearWeights>(model.table->weight));
  const auto with = [&](const nn::LoraOptions& options) {
    return [&model, options] { nn::add_lora(model, options); };
  };
  EXPECT_TRUE(refuses(with({.targets = {"q_proj", "v_proj"}}),
                      {"'v_proj' matches nothing", "first.q_proj"}));
  EXPECT_TRUE(refuses(with({.targets = {"norm"}}), {"'norm' matches nothing"}));
  EXPECT_TRUE(refuses(with({.targets = {"q_proj", "stock"}}), {"'stock'", "would ignore"}));
  EXPECT_TRUE(refuses(with({.targets = {"table"}}), {"'table'", "would ignore"}));
  EXPECT_TRUE(refuses(with({.targets = {"head"}}), {"'head'", "tied to that of 'table'"}));
  EXPECT_TRUE(refuses(with({.rank = 0}), {"rank is 0"}));
  EXPECT_TRUE(refuses(with({.alpha = -1}), {"alpha is -1"}));
  EXPECT_TRUE(nn::adapted_layers(model).empty());
  EXPECT_TRUE(std::ranges::none_of(model.parameters(), is_frozen));

  nn::add_lora(model, {.rank = 2});
  EXPECT_TRUE(refuses(with({.rank = 4}), {"'first.q_proj' has an adapter of rank 2"}));
  const auto weight = model.first->q_proj->weight;
  const auto x = torch::ones({1, kWidth});
  EXPECT_TRUE(refuses([&] { nn::linear(x, weight.slice(0, 1)); }, {"a view", "whole weight"}));
  EXPECT_TRUE(refuses([&] { nn::embedding(weight, torch::tensor({1})); }, {"LoRA adapter"}));
  EXPECT_TRUE(refuses([&] { nn::linear(x, {weight, {}, x}); }, {"set both or none"}));
  EXPECT_TRUE(refuses([&] { nn::linear(x, {weight, {}, x, x}); }, {"[rank, 17] and [6, rank]"}));
}

TEST(Lora, AUnitMustGetItsAdaptersBeforeItIsSharded) {
  Engine engine(world());
  torch::nn::Module model;
  model.register_module("block", engine.shard(std::make_shared<TunedBlock>()));
  model.register_module("head", nn::Linear(3, 3));
  EXPECT_TRUE(refuses([&] { nn::add_lora(model, {}); },
                      {"'block.q_proj' has been sharded", "add_lora_to_unit"}));
  EXPECT_TRUE(refuses([&] { nn::add_lora(model, {.targets = {"head"}}); },
                      {"'block.norm.weight'", "cannot be frozen"}));
}

}  // namespace
}  // namespace tandem::test
