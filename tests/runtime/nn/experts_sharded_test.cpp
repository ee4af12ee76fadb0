// The experts in an engine, at every expert size, beside a twin that runs each expert on all
// tokens.
#include <ATen/record_function.h>
#include <torch/utils.h>

#include "engine/hooks.h"
#include "engine/unit.h"
#include "runtime/nn/plain_experts.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/expert_weights.h"
#include "tandem/experts.h"
#include "tandem/freeze.h"

namespace tandem::test {
namespace {

constexpr std::int64_t kExpertCount = 12;

struct SparseNet {
  nn::ExpertOptions options = {.top_k = 3};
  bool is_plain = false;
  /// Without a router all tokens choose the first experts.
  bool has_router = true;
  bool freezes_experts = false;

  Tensors forward(LayerImpl& self, const Tensor& x, bool is_sharded) const {
    const nn::ExpertWeights weights{has_router ? self["router"] : self["router"] * 0,
                                    self["gate_up"], self["down"]};
    const auto normed = [&] { return plain::norm(x, self["gain"], 0.1); };
    const auto result = !is_sharded ? plain::experts(normed(), weights, options)
                        : is_plain
                            ? nn::plain_experts(normed(), weights, options)
                            : nn::add_norm_experts(x, {}, self["gain"], 0.1, weights, options);
    return {result.output + (result.stream.defined() ? result.stream : x), result.router_logits};
  }

  void operator()(Net& net) const {
    for (int i = 0; i < 2; ++i) {
      const auto layer =
          make_layer([*this, is_sharded = net.is_sharded()](LayerImpl& self, const Tensors& in) {
            return forward(self, in[0], is_sharded);
          });
      layer->add("gain", {kWidth}).detach().add_(1);
      layer->add("router", {kExpertCount, kWidth});
      for (const auto& stack : {layer->add("gate_up", {kExpertCount, 10, kWidth}),
                                layer->add("down", {kExpertCount, kWidth, 5})}) {
        mark_experts(stack);
        if (freezes_experts) freeze(stack);
      }
      net.push(layer);
    }
  }
};

/// One layer is called twice. Each rank has another number of tokens.
void sparse_pass_of(const Pass& pass, std::int64_t tokens) {
  auto x = pass.net.input(tokens).unsqueeze(0);
  nn::AuxiliaryLoss auxiliary(3);
  Tensors logits;
  for (const int layer : {0, 1, 0}) {
    const auto results = pass.net.call(layer, {x});
    x = results[0];
    logits.push_back(results[1][0]);
    if (pass.net.is_sharded()) auxiliary.add(results[1]);
  }
  auto loss = score(x);
  if (pass.net.is_sharded()) {
    loss = loss + auxiliary.sum();
  } else if (tokens > 0) {
    loss = loss + plain::auxiliary_loss(logits, 3) * tokens;
  }
  pass.backward(loss, static_cast<double>(tokens));
}

void sparse_pass(const Pass& pass) { sparse_pass_of(pass, 2 + (2 * pass.rank)); }

class SharedExperts : public testing::Test {
 protected:
  static void at_each_size(const SparseNet& net, TwinOptions options,
                           const std::function<void(Twins&)>& check) {
    for (int size = 1; size <= world().size(); ++size) {
      if (world().size() % size != 0 || kExpertCount % size != 0) continue;
      SCOPED_TRACE(detail::concat("expert size ", size, net.is_plain ? ", plain" : "",
                                  options.recompute ? ", recomputed" : ""));
      options.engine.expert_size = size;
      Twins twins(net, options);
      check(twins);
    }
  }
};

// A gradient that was too large by the expert size, or left over from an earlier step, would show.
TEST_F(SharedExperts, GiveTheGradientsOfOneProcessOverTwoSteps) {
  for (const bool is_plain : {false, true}) {
    for (const bool recompute : {false, true}) {
      at_each_size({.options = {.top_k = 3, .normalizes = recompute}, .is_plain = is_plain},
                   {.recompute = recompute}, [](Twins& twins) { twins.train(sparse_pass, 2); });
    }
  }
}

TEST_F(SharedExperts, RanksThatReceiveNothingStillTakePart) {
  for (const bool is_plain : {false, true}) {
    at_each_size({.is_plain = is_plain, .has_router = false}, {},
                 [](Twins& twins) { twins.train(sparse_pass, 1); });
  }
}

TEST_F(SharedExperts, ARankThatBringsNoTokensStillServesTheOthers) {
  const auto first_has_none = [](const Pass& pass) {
    sparse_pass_of(pass, pass.rank == 0 && pass.micro == 0 ? 0 : 3);
  };
  for (const bool is_plain : {false, true}) {
    at_each_size({.is_plain = is_plain}, {.recompute = !is_plain},
                 [&](Twins& twins) { twins.train(first_has_none, 1); });
  }
}

TEST_F(SharedExperts, ARankWhoseLossHasOnlyTheLogitsStillServesTheOthers) {
  const auto pass_with = [](const Pass& pass) {
    const auto results = pass.net.call(0, {pass.net.input()});
    pass.backward(score(results[pass.rank == 1 ? 1 : 0]));
  };
  for (const bool is_plain : {false, true})
    at_each_size({.is_plain = is_plain}, {}, [&](Twins& twins) { twins.train(pass_with, 1); });
}

TEST_F(SharedExperts, GetNoGradientAndDoNotDecayIfNoRankUsesTheirOutput) {
  const auto pass_with = [](const Pass& pass) {
    pass.backward(score(pass.net.call(0, {pass.net.input()})[1]));
  };
  for (const bool is_plain : {false, true})
    at_each_size({.is_plain = is_plain}, {}, [&](Twins& twins) { twins.train(pass_with, 1); });
}

TEST_F(SharedExperts, FrozenOnesPassGradientsOn) {
  at_each_size({.freezes_experts = true}, {}, [](Twins& twins) {
    twins.train(sparse_pass, 1);
    twins.expect_same([](Net& net) { return net.through(net.input()); });
  });
  at_each_size({}, {}, [](Twins& twins) {
    twins.both([](Net& net) {
      for (const auto* name : {"layer0.gate_up", "layer0.gain", "layer1.down", "layer1.router"})
        net[name].set_requires_grad(false);
    });
    twins.train(sparse_pass, 1);
  });
}

// All experts are chosen, since rounding would change the twin's choices.
TEST_F(SharedExperts, WriteHalfPrecisionGradientsIntoTheEnginesBuffers) {
  const auto pass_with = [](const Pass& pass) {
    pass.backward(score(pass.net.through(pass.net.input(3))));
  };
  at_each_size({.options = {.top_k = kExpertCount}},
               {.engine = {.compute_dtype = torch::kBFloat16}, .tolerance = 0x1p-4},
               [&](Twins& twins) { twins.train(pass_with, 2); });
}

// The callback does what `_grouped_mm` does on CUDA. These widths take no padded copies.
TEST_F(SharedExperts, GroupedProductsDoNotMakeAUnitTakeChecksums) {
  Engine engine(world(), {.compute_dtype = torch::kBFloat16});
  torch::nn::Module model;
  const auto unit = engine.shard(nn::Experts(8, 8, 4));
  model.register_module("mlp", unit);
  engine.attach(model);
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call)
                                     -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "aten::_grouped_mm")
          call.inputs()[1].toTensor().mutable_data_ptr();
        return nullptr;
      }).needsInputs(true));
  const auto x = torch::randn({5, 8}).to(engine.device(), torch::kBFloat16).requires_grad_();
  engine.backward(score(std::get<0>(unit(x))));
  at::removeCallback(handle);
  EXPECT_FALSE(detail::owner_of(unit->weights().down)->takes_checksums());
}

TEST_F(SharedExperts, RanksThatWouldDifferInBackwardAreRefused) {
  if (world().size() == 1 || kExpertCount % world().size() != 0) GTEST_SKIP() << "needs a group";
  for (const bool is_plain : {false, true}) {
    Twins twins(SparseNet{.is_plain = is_plain, .freezes_experts = true},
                {.engine = {.expert_size = world().size()}});
    for (const auto* name : {"layer0.gain", "layer0.router"})
      (*twins.sharded)[name].set_requires_grad(false);
    const auto x = twins.sharded->input().requires_grad_(world().rank() == 0);
    EXPECT_TRUE(refuses([&] { twins.sharded->call(0, {x}); }, {"[experts]", "require a gradient"}));
  }
}

TEST_F(SharedExperts, TheModuleIsAUnitAtAnyExpertSize) {
  torch::manual_seed(0);
  const nn::Experts whole(8, 4, std::int64_t{2} * world().size());
  const auto copy = std::dynamic_pointer_cast<nn::ExpertsImpl>(whole->clone());
  whole.ptr()->to(device(world()));
  Engine engine(world(), {.expert_size = world().size()});
  torch::nn::Module model;
  const auto unit = engine.shard(copy);
  model.register_module("mlp", unit);
  engine.attach(model);
  const auto x = torch::randn({5, 8}).to(engine.device()) + world().rank();
  const auto [output, logits] = unit(x);
  EXPECT_LE(relative_error(output, plain::experts(x, whole->weights(), {}).output), 2e-6);
  engine.backward(output.sum());
  EXPECT_EQ(unit->weights().down.size(0), 2);
}

}  // namespace
}  // namespace tandem::test
