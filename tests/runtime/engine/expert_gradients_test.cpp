// Experts that are shared out get the gradients and the updates of one plain process.
#include <torch/utils.h>

#include <cmath>

#include "engine/engine_state.h"
#include "runtime/engine/expert_net.h"
#include "tandem/expert_weights.h"
#include "tandem/freeze.h"
#include "tandem/nn.h"
#include "tandem/optim.h"
#include "tandem/verify.h"

namespace tandem::test {
namespace {

// Backward must overwrite or zero each gradient that this step has not written yet.
void poison_expert_gradients(Twins& twins) {
  twins.watch->before = [&engine = twins.engine](const detail::Operation& operation) {
    if (operation.kind != detail::Operation::Kind::kOpen) return;
    auto& unit = engine.state().passes().executor().unit(operation.unit);
    if (unit.sharding().same_experts.size > 1) return;
    for (const auto& parameter : unit.parameters()) {
      if (parameter.experts && parameter.trained && !parameter.used)
        parameter.slice_gradient.fill_(NAN);
    }
  };
}

// The sizes include a group of one rank for each expert, and one that is the whole world.
TEST(ExpertStorage, GradientsAndTheirNormAreOffByNoGroupsSize) {
  const auto test = [](const EngineOptions& options) {
    Twins twins(with_experts, {.engine = options});
    poison_expert_gradients(twins);
    twins.train(through_experts, 2);
    twins.expect_same(experts_loss);
  };
  for_expert_sizes({.max_grad_norm = 0.5}, test, 1);
}

TEST(ExpertStorage, EveryWayToHoldAndSendWeightsMatchesTheReference) {
  for (const EngineOptions& each :
       {EngineOptions{.weight_buffers = kAllUnits, .overlap = false},
        EngineOptions{.register_buffers = true, .share_buffers = false},
        EngineOptions{.offload = Offload::kOptimizer, .offload_chunk = 256}}) {
    for_expert_sizes(each, [](const EngineOptions& options) {
      Twins twins(with_experts, {.engine = options});
      twins.train(through_experts, 1);
      twins.expect_same(experts_loss);
    });
  }
}

// Only the last rank's rows reach an expert, and only the one that the micro-batch names. So the
// ranks that hold the same experts disagree on whether they were used.
TEST(ExpertStorage, ExpertsThatNoRankUsesAreReducedWithTheOthers) {
  for_expert_sizes({}, [](const EngineOptions& options) {
    Twins twins(
        [](Net& net) {
          for (int i = 0; i < 3; ++i) net.push(expert_layer());
        },
        {.engine = options});
    poison_expert_gradients(twins);
    const auto run = [&](const Pass& pass) {
      auto x = pass.net.input();
      for (int i = 0; i < 3; ++i) {
        const auto active = torch::zeros({expert_count()}, torch::kBool);
        const bool is_last_group = pass.rank >= world().size() - options.expert_size;
        if (is_last_group && i != pass.step) active[pass.micro == 0 ? 0 : -1] = true;
        x = pass.net.call(i, {x, active})[0];
      }
      pass.backward(score(x));
    };
    twins.train(run);
  });
}

TEST(ExpertStorage, ExpertsOrAllElseMayBeFrozenForAWhileOrForGood) {
  const auto is_expert = [](const std::string& name) {
    return name.find("expert") != std::string::npos;
  };
  for (const bool registers : {false, true}) {
    for_expert_sizes({.register_buffers = registers}, [&](const EngineOptions& options) {
      const auto build = [](Net& net) {
        with_experts(net);
        freeze(net["expert_bias"]);
        for (const auto* name : {"experts", "weight"}) {
          const auto layer = expert_layer();
          freeze((*layer)[name]);
          net.push(layer);
        }
      };
      Twins twins(build, {.engine = options});
      poison_expert_gradients(twins);
      for (const bool trains_experts : {false, true}) {
        twins.both([&](Net& net) {
          for (const auto& item : net.named_parameters()) {
            if (is_frozen(*item) || item.key() == "layer0.gain") continue;
            item->set_requires_grad(is_expert(item.key()) == trains_experts);
          }
        });
        twins.train(through_experts, 1);
      }
    });
  }
}

// A model whose gradients are whole numbers, which every sum keeps exact.
class WholeNumberExperts {
 public:
  explicit WholeNumberExperts(const EngineOptions& options)
      : engine(world(), options), net_(&engine, false, options.compute_dtype) {
    torch::manual_seed(1);
    for (int i = 0; i < 3; ++i) {
      const auto layer = make_layer([](LayerImpl& self, const Tensors& in) {
        const auto experts = self["experts"];
        const auto own = in[0].narrow(0, first_expert(experts), experts.size(0));
        // Fewer ranks hold an expert than a dense weight.
        const auto share = expert_count() / experts.size(0);
        return Tensors{((experts * own).sum() * share) + (self["gain"] * in[0]).sum()};
      });
      layer->add("gain", {expert_count(), 150});
      mark_experts(layer->add("experts", {expert_count(), 150}));
      net_.push(layer);
    }
    engine.attach(net_);
  }

  /// Two micro-batches, in each of which every parameter's mean gradient is `gradient`.
  void accumulate(const Tensor& gradient) {
    const auto input = gradient.to(engine.device(), engine.compute_dtype());
    for (int micro = 0; micro < 2; ++micro) {
      Tensors losses;
      for (int i = 0; i < net_.size(); ++i) losses.push_back(net_.call(i, {input})[0]);
      engine.backward(torch::stack(losses).sum());
    }
    engine.finish_gradients();
  }

  Engine engine;

 private:
  Net net_;
};

TEST(ExpertStorage, InBf16GradientsStayExactAndUpdatesRoundAlikeInEverySize) {
  torch::manual_seed(2);
  const auto gradient = torch::randint(-8, 8, {expert_count(), 150}, torch::kFloat);
  const auto bf16 = torch::kBFloat16;
  for (const EngineOptions& each :
       {EngineOptions{.compute_dtype = bf16, .reduce_dtype = bf16},
        EngineOptions{.state_dtype = bf16},
        EngineOptions{.compute_dtype = bf16, .reduce_dtype = bf16, .state_dtype = bf16},
        EngineOptions{
            .compute_dtype = bf16, .offload = Offload::kOptimizer, .state_dtype = bf16}}) {
    Tensors expected;
    const auto test = [&](const EngineOptions& options) {
      WholeNumberExperts model(options);
      const Watch watch(model.engine);
      AdamW optimizer(model.engine.parameters(), {.lr = 1e-3});
      for (int step = 0; step < 2; ++step) {
        model.accumulate(gradient);
        for (const auto& whole : join_slices(model.engine, true))
          EXPECT_TRUE(whole.equal(gradient));
        model.engine.step(optimizer);
      }
      if (options.state_dtype != bf16) return;
      const auto weights = join_slices(model.engine);
      if (expected.empty()) expected = weights;
      EXPECT_TRUE(identical(weights, expected));
    };
    for_expert_sizes(each, test, 1);
  }
}

VerifyReport verify_experts(const EngineOptions& options, const Build& fill) {
  const auto build = [&](Engine& engine) {
    auto net = std::make_shared<Net>(&engine, true, options.compute_dtype);
    fill(*net);
    return net;
  };
  torch::manual_seed(3);
  return verify(world(), build, [](const auto& net) { return experts_loss(*net); }, {options});
}

TEST(ExpertStorage, VerifyPassesARightModelInEachPrecision) {
  const auto bf16 = torch::kBFloat16;
  for (const EngineOptions& each :
       {EngineOptions{}, EngineOptions{.compute_dtype = bf16},
        EngineOptions{.compute_dtype = torch::kHalf, .initial_loss_scale = 4},
        EngineOptions{.reduce_dtype = bf16, .state_dtype = bf16}}) {
    for_expert_sizes(each, [](const EngineOptions& options) {
      const auto report = verify_experts(options, with_experts);
      EXPECT_TRUE(report) << report.message;
    });
  }
}

TEST(ExpertStorage, VerifyNamesExpertsWhoseGradientIsScaledByTheGroupsSize) {
  for_expert_sizes({}, [](const EngineOptions& options) {
    const auto report = verify_experts(options, [](Net& net) {
      with_experts(net);
      const auto layer = expert_layer();
      (*layer)["experts"].register_hook(
          [](const Tensor& gradient) { return gradient * (expert_count() / gradient.size(0)); });
      net.push(layer);
    });
    EXPECT_FALSE(report);
    EXPECT_EQ(report.parameter, "layer3.experts");
    EXPECT_NEAR(report.error, options.expert_size - 1, 1e-4);
  });
}

TEST(ExpertStorage, VerifyPassesExpertsOnSplitSequences) {
  const SequenceSplit split{ProcessGroup(world(), world().size()), (3 * world().size()) + 1};
  const auto attend = [split](LayerImpl& self, const Tensors& in) {
    const auto heads = torch::linear(in[0], self["heads"]).view({1, 4, -1, 8}).transpose(1, 2);
    const auto mixed = nn::attention(heads, heads, heads, {.split = split})[0].transpose(0, 1);
    return Tensors{in[0] + mixed.flatten(1).mm(self["heads"]).tanh()};
  };
  const auto report = verify_experts({.expert_size = world().size()}, [&](Net& net) {
    with_experts(net);
    const auto layer = make_layer(attend);
    layer->add("heads", {std::int64_t{8} * world().size(), kWidth});
    net.push(layer);
  });
  EXPECT_TRUE(report) << report.message;
}

}  // namespace
}  // namespace tandem::test
