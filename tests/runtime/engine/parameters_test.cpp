// Frozen, unused, tied and oddly sized parameters.
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include "support/twins.h"

namespace tandem::test {
namespace {

class Parameters : public testing::TestWithParam<bool> {
 protected:
  static TwinOptions options() {
    return {.engine = {.max_grad_norm = 10}, .recompute = GetParam()};
  }
};
INSTANTIATE_TEST_SUITE_P(Recompute, Parameters, testing::Bool());

void set_trained(const torch::nn::Module& module, bool trained) {
  for (const auto& parameter : module.parameters()) parameter.set_requires_grad(trained);
}

TEST_P(Parameters, TiedWeightsGetBothGradients) {
  const auto build = [](Net& net) {
    net.register_parameter("head", net.add("embedding", {17, kWidth}));
    const auto layer = dense_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{dense(self, in[0]).mm(self["again"])};
    });
    layer->register_parameter("again", (*layer)["weight"]);
    net.push(layer);
    net.fill(5);
  };
  Twins twins(build, options());
  twins.train([](const Pass& pass) {
    auto& net = pass.net;
    const auto tokens = torch::randint(17, {6}).to(net["head"].device());
    pass.backward(
        score(torch::linear(net.through(torch::embedding(net["embedding"], tokens)), net["head"])));
  });
  EXPECT_EQ(twins.engine.parameters().size(), 1 + (5 * 3));
}

TEST_P(Parameters, ARootParameterCanServeSeveralUnitsAsAnArgument) {
  const auto build = [](Net& net) {
    net.add("shared", {kWidth, kWidth});
    for (int i = 0; i < 5; ++i) {
      net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
        return Tensors{dense(self, in[0].mm(in[1]))};
      }));
    }
  };
  Twins(build, options()).train([](const Pass& pass) {
    auto x = pass.net.input();
    for (int i = 0; i < 5; ++i) x = pass.net.call(i, {x, pass.net["shared"]})[0];
    pass.backward(score(x));
  });
}

TEST_P(Parameters, FrozenOnesStayPutHaveNoStateAndCanBeUnfrozen) {
  const auto build = [](Net& net) {
    net.add("embedding", {kWidth, kWidth}).set_requires_grad(false);
    net.fill(3);
    set_trained(net.layer(0), false);
    set_trained(net.layer(2), false);
    const auto adapted = dense_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{dense(self, in[0]) + in[0].mm(self["down"]).mm(self["up"])};
    });
    set_trained(*adapted, false);
    adapted->add("down", {kWidth, 2});
    adapted->add("up", {2, kWidth});
    net.push(adapted);
    net.fill(6);
  };
  const auto output = [](Net& net) { return net.through(net.input().mm(net["embedding"])); };
  const auto run = [&](const Pass& pass) { pass.backward(score(output(pass.net))); };
  Twins twins(build, options());
  const auto before = twins.slice("layer2.weight").clone();
  const auto frozen_bytes = twins.engine.memory().gradients;
  twins.train(run);
  EXPECT_TRUE(twins.slice("layer2.weight").equal(before));
  for (const auto& parameter : twins.engine.named_parameters()) {
    const bool trained = (*twins.sharded)[parameter.name].requires_grad();
    EXPECT_EQ(twins.optimizer->state().count(parameter.slice.unsafeGetTensorImpl()) > 0,
              trained && parameter.slice.numel() > 0)
        << parameter.name;
  }

  twins.expect_same(output);
  twins.both([](Net& net) { set_trained(net, true); });
  twins.train(run);
  EXPECT_EQ(twins.engine.memory().gradients, twins.engine.memory().shards);
  EXPECT_LT(frozen_bytes, twins.engine.memory().gradients * 2 / 3);
  twins.both([](Net& net) { set_trained(net.layer(5), false); });
  twins.train(run);
}

TEST_P(Parameters, ABranchThatIsNotUsedGetsNoUpdate) {
  const auto build = [](Net& net) {
    net.add("never", {3});
    net.fill(2);
    net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{in.size() > 1 ? dense(self, in[0]) : in[0] * self["gain"]};
    }));
    net.fill(5);
  };
  Twins(build, options())
      .train(
          [](const Pass& pass) {
            const auto x = pass.net.through(pass.net.input(), {0, 1});
            const bool whole = pass.step == 0 || (pass.step == 2 && pass.micro == 1);
            pass.backward(
                score(pass.net.through(pass.net.call(2, Tensors(whole ? 2 : 1, x))[0], {3, 4})));
          },
          5);
}

TEST_P(Parameters, RanksMayTakeDifferentExpertsInsideAUnit) {
  const auto build = [](Net& net) {
    net.fill(2);
    const auto experts = make_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{in[0].mm(self["expert" + std::to_string(in[1].item<int>())])};
    });
    for (int i = 0; i < 4; ++i) experts->add("expert" + std::to_string(i), {kWidth, kWidth});
    net.push(experts);
    net.fill(5);
  };
  Twins(build, options()).train([](const Pass& pass) {
    const auto x = pass.net.through(pass.net.input(), {0, 1});
    pass.backward(
        score(pass.net.through(pass.net.call(2, {x, torch::tensor(pass.rank)})[0], {3, 4})));
  });
}

TEST_P(Parameters, SizesMayBeAnything) {
  const auto build = [](Net& net) {
    const auto tiny = make_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{in[0] * self["scalar"] + self["pair"].sum() + self["none"].sum() +
                     self["count"]};
    });
    tiny->add("scalar", {});
    tiny->add("none", {0, 3});
    tiny->register_parameter("pair", torch::randn({4}).slice(0, 0, 4, 2));  // a view, with gaps
    tiny->register_parameter("count", torch::tensor(2), false);
    net.push(tiny);
    net.push(make_layer([](LayerImpl&, const Tensors& in) { return Tensors{in[0].sin()}; }));
    const auto large = make_layer([](LayerImpl& self, const Tensors& in) {
      const auto rows = torch::arange(4, in[0].device()) * 97;
      return Tensors{in[0] + torch::embedding(self["table"], rows, -1, false, /*sparse=*/true)};
    });
    large->add("table", {307, kWidth});
    net.push(large);
    net.fill(6);
  };
  Twins twins(build, options());
  twins.train();
  const auto memory = twins.engine.memory();
  EXPECT_EQ(memory.largest_unit, "layer2");
  EXPECT_NEAR(memory.buffers, world().size() > 1 ? 4 * 4 * 307 * kWidth : 0, 4 * 4 * 64 * 3);
}

TEST(Attach, AModelNeedsNoUnits) {
  Twins([](Net& net) { net.add("weight", {kWidth, 3}); }).train([](const Pass& pass) {
    pass.backward(score(pass.net.input().mm(pass.net["weight"])));
  });
}

TEST(Attach, StartingWeightsAreThoseOfOneProcessAndThenRanksGetTheirOwnRandomness) {
  const auto build = [](Net& net) {
    net.fill(5);
    net.register_module("head", torch::nn::Linear(100, 7));
  };
  torch::manual_seed(world().rank());  // the engine goes by rank 0's
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  build(net);
  engine.attach(net);
  const auto draw = torch::randn({}).item<float>();

  torch::manual_seed(0);
  Net plain(nullptr, false, torch::kFloat);
  build(plain);
  for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
    EXPECT_TRUE(slice.cpu().equal(plain[name].flatten().slice(0, begin, end))) << name;
  }
  EXPECT_EQ(draw == torch::randn({}).item<float>(), world().rank() == 0);
}

testing::AssertionResult attach_refuses(const Build& build,
                                        std::initializer_list<std::string> words) {
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  return refuses(
      [&] {
        build(net);
        engine.attach(net);
      },
      words);
}

TEST(Attach, SharingBetweenUnitsIsRefusedWithBothPaths) {
  const auto share = [](const std::function<Tensor(const Tensor&)>& view, bool take_first) {
    return [=](Net& net) {
      const auto first = dense_layer();
      const auto weight = (*first)["weight"];
      auto shared = take_first ? view(weight) : Tensor();
      net.push(first);
      net.fill(4);
      const auto last = dense_layer();
      last->register_parameter("again", take_first ? shared : view(weight));
      net.push(last);
    };
  };
  EXPECT_TRUE(attach_refuses(share([](const Tensor& t) { return t; }, true),
                             {"layer0.weight", "layer4.again", "argument"}));
  for (const bool take_first : {true, false}) {
    EXPECT_TRUE(attach_refuses(share([](const Tensor& t) { return t.detach().t(); }, take_first),
                               {"layer0.weight", "layer4.again", "share memory"}));
  }
  EXPECT_TRUE(attach_refuses(
      [](Net& net) {
        net.fill(2);
        net.register_parameter("head", net["layer1.weight"]);
      },
      {"'head' in the root", "layer1.weight"}));
}

TEST(Attach, RanksThatDifferAreAllToldTheFirstDifference) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  const bool odd = world().rank() == 1;
  const auto with = [](const std::function<void(Net&)>& change) {
    return [=](Net& net) {
      net.fill(5);
      change(net);
    };
  };
  EXPECT_TRUE(attach_refuses(
      with([&](Net& net) { net.add("w", {odd ? 2 : 3, odd ? 3 : 2}); }),
      {"rank 0 has parameter 'w' of shape [3, 2]", "rank 1 has parameter 'w' of shape [2, 3]"}));
  EXPECT_TRUE(
      attach_refuses(with([&](Net& net) { net.fill(odd ? 6 : 5); }), {"rank 1 has unit 'layer5'"}));
  EXPECT_TRUE(attach_refuses(with([&](Net& net) { net["layer3.bias"].set_requires_grad(!odd); }),
                             {"rank 1 has frozen parameter 'layer3.bias'"}));
  EXPECT_TRUE(attach_refuses(with([&](Net& net) { net.push(dense_layer(), odd); }),
                             {"'layer5' (recomputed)"}));
  EXPECT_TRUE(attach_refuses(with([&](Net& net) {
                               torch::manual_seed(world().rank());
                               net.add("w", {4});
                             }),
                             {"starting values", "'w'", "same seed"}));

  Engine engine(world(), {.compute_dtype = odd ? torch::kBFloat16 : torch::kFloat});
  Net net(&engine, false, torch::kFloat);
  EXPECT_TRUE(refuses([&] { engine.attach(net); }, {"rank 1 has compute_dtype BFloat16"}));
}

}  // namespace
}  // namespace tandem::test
