// Orders of calls, and the ways in which gradients enter and leave a unit.
#include <torch/autograd.h>
#include <torch/utils.h>

#include <thread>

#include "support/twins.h"

namespace tandem::test {
namespace {

class Calls : public testing::TestWithParam<bool> {
 protected:
  static TwinOptions options() { return {.recompute = GetParam()}; }
  /// Five layers, of which the middle one has this forward.
  static Build around(const LayerImpl::Forward& middle) {
    return [=](Net& net) {
      net.fill(2);
      net.push(dense_layer(middle));
      net.fill(5);
    };
  }
  static Tensor first_two(Net& net) { return net.through(net.input(), {0, 1}); }
};
INSTANTIATE_TEST_SUITE_P(Recompute, Calls, testing::Bool());

TEST_P(Calls, AUnitMayBeCalledAgain) {
  for (const std::vector<int>& order :
       {std::vector{0, 1, 1, 2}, {0, 1, 2, 3, 0}, {4, 3, 4, 3, 4, 4}}) {
    Twins(five_layers, options()).train([&](const Pass& pass) {
      pass.backward(score(pass.net.through(pass.net.input(), order)));
    });
  }
}

TEST_P(Calls, AWrongPrefetchCostsOnlyTime) {
  const std::vector<int> orders[] = {{0, 2, 3}, {0, 1}, {0, 1, 2, 3, 4}, {3}, {0, 1, 2, 3, 4}};
  Twins(five_layers, options())
      .train(
          [&](const Pass& pass) {
            pass.backward(score(pass.net.through(pass.net.input(), orders[pass.step])));
          },
          5);
}

TEST_P(Calls, AnyOfSeveralOutputsMayReachTheLoss) {
  const auto with_auxiliary = [](LayerImpl& self, const Tensors& in) {
    const auto hidden = dense(self, in[0]).masked_fill(in[1] == 0, 0);
    return Tensors{hidden, in[1] + 1, (in[0] * self["bias"]).square().mean(), Tensor()};
  };
  Twins(around(with_auxiliary), options()).train([](const Pass& pass) {
    const auto skip = pass.net.through(pass.net.input(), {0});
    const auto mask = torch::randint(3, {4, kWidth}).to(skip.device());
    const auto out = pass.net.call(2, {pass.net.through(skip, {1}), mask});
    const auto main = score(pass.net.through(out[0], {3, 4}) + skip);
    pass.backward(pass.step == 0 ? main : pass.step == 1 ? out[2] : main + out[2]);
  });
}

Tensors stashing(LayerImpl& self, const Tensors& in) {
  self.stash = torch::linear(in[0], self["weight"]).square().mean();
  return {dense(self, in[0])};
}

TEST_P(Calls, AStashedIntermediateCountsBesideTheOutputs) {
  Twins(around(stashing), options()).train([](const Pass& pass) {
    const auto output = pass.net.through(pass.net.input());
    pass.backward(score(output) + pass.net.layer(2).stash);
  });
}

TEST_P(Calls, AStashedIntermediateAloneIsRefused) {
  Twins twins(around(stashing), options());
  auto& net = *twins.sharded;
  const auto output = net.through(net.input());
  const auto stash = net.layer(2).stash;
  EXPECT_TRUE(refuses([&] { twins.engine.backward(stash); }, {"layer2", "Return that tensor"}));
  EXPECT_TRUE(
      refuses([&] { twins.engine.backward(score(net.through(net.input())) + stash); }, {"layer2"}))
      << "another call's gate does not stand in";
  twins.train();
}

TEST_P(Calls, AnOutputMayBeEditedInPlaceEvenIfItIsAView) {
  const auto reshaping = [](LayerImpl& self, const Tensors& in) {
    return Tensors{dense(self, in[0]).view({2, 2, kWidth})};
  };
  Twins(around(reshaping), options()).train([](const Pass& pass) {
    const auto x = first_two(pass.net);
    auto y = pass.net.call(2, {x})[0];
    y += x.view_as(y);
    pass.backward(score(pass.net.through(y.relu_(), {3, 4})));
  });
}

TEST_P(Calls, AnOutputNeverShowsTheBuffer) {
  const auto slicing = [](LayerImpl& self, const Tensors&) {
    return Tensors{self["weight"].slice(0, 2, 6), self["bias"]};
  };
  const auto output = [](Net& net) {
    const auto own = net.call(2, {});
    return net.through(net.input(), {0, 1, 3, 4}) * own[0] + own[1];
  };
  Twins twins(around(slicing), options());
  twins.train([&](const Pass& pass) { pass.backward(score(output(pass.net))); });
  twins.expect_same(output);
}

Tensors aliasing(LayerImpl& self, const Tensors& in) {
  const auto y = dense(self, in[0]);
  return {in[0], y, y.t()};
}

TEST_P(Calls, OutputsMayAliasInputsAndEachOtherButThenNotBeEdited) {
  Twins twins(around(aliasing), options());
  twins.train([](const Pass& pass) {
    const auto out = pass.net.call(2, {first_two(pass.net)});
    pass.backward(score(pass.net.through(out[0] * out[1], {3, 4})) + score(out[2]));
  });
  for (auto& output : twins.sharded->call(2, {first_two(*twins.sharded)})) {
    EXPECT_TRUE(refuses<c10::Error>([&] { output.mul_(2); }, {"layer2", "cloning"}));
  }
}

TEST_P(Calls, AUnitMayEditItsInputInPlace) {
  const auto editing = [](LayerImpl& self, const Tensors& in) {
    return Tensors{dense(self, in[0].mul_(2).relu_())};
  };
  Twins(around(editing), options()).train();
}

TEST_P(Calls, SeveralForwardsMayBeUnderWay) {
  Twins(five_layers, options())
      .train(
          [](const Pass& pass) {
            const auto first = score(pass.net.through(pass.net.input()));
            const auto second = score(pass.net.through(pass.net.input()));
            if (pass.step == 0) pass.backward(first * second.sqrt());
            if (pass.step == 1 || pass.step == 3) pass.backward(first);
            if (pass.step == 1 || pass.step == 2) pass.backward(second, 3);
            if (pass.step == 2) pass.backward(first);
          },
          4);
}

TEST_P(Calls, ASecondBackwardOrOneAfterAnUpdateIsRefused) {
  Twins twins(five_layers, options());
  auto& net = *twins.sharded;
  const auto output = net.through(net.input());
  const auto early = score(net.through(net.input()));
  twins.engine.backward(score(output));
  EXPECT_TRUE(refuses([&] { twins.engine.backward(output.sum()); }, {"layer4", "backward once"}));
  twins.engine.step(*twins.optimizer);
  EXPECT_TRUE(refuses([&] { twins.engine.backward(early); }, {"layer4", "Run forward again"}));
}

TEST_P(Calls, EvaluationAtAnyPointSeesTheNewestWeightsAndChangesNothing) {
  Twins twins(five_layers, options());
  Twins undisturbed(five_layers, options());
  const auto evaluate = [&] {
    twins.expect_same([](Net& net) { return net.through(net.input()); });
    twins.expect_same([](Net& net) {
      const c10::InferenceMode inference;
      return net.through(net.input(), {4, 0});
    });
  };
  for (int step = 0; step < 3; ++step) {
    for (int micro = 0; micro < 2; ++micro) {
      evaluate();
      twins.accumulate([](const Pass& pass) {
        const auto loss = score(pass.net.through(pass.net.input()));
        {
          const torch::NoGradGuard between_forward_and_backward;
          pass.net.through(pass.net.input(), {1, 2});
        }
        pass.backward(loss);
      });
      undisturbed.accumulate();
    }
    twins.engine.finish_gradients();
    evaluate();
    twins.step();
    undisturbed.step();
  }
  for (const auto& [name, master] : twins.masters)
    EXPECT_TRUE(twins.slice(name).equal(undisturbed.slice(name))) << name;
}

TEST_P(Calls, GradientsReachTheInput) {
  Twins twins(five_layers, options());
  std::map<const Net*, Tensor> gradients;
  twins.accumulate([&](const Pass& pass) {
    const auto x = pass.net.input().requires_grad_();
    pass.backward(score(pass.net.through(x)));
    if (pass.rank == world().rank()) gradients[&pass.net] = x.grad();
  });
  EXPECT_LE(relative_error(gradients[twins.sharded.get()], gradients[twins.plain.get()]), 1e-5);
}

TEST_P(Calls, BackwardOutsideTheEngineIsRefused) {
  Twins twins(
      [](Net& net) {
        net.add("scale", {});
        net.fill(5);
      },
      options());
  auto& net = *twins.sharded;
  EXPECT_TRUE(refuses([&] { score(net.through(net.input())).backward(); },
                      {"layer4", "engine.backward(loss)"}));
  EXPECT_TRUE(
      refuses([&] { (net["scale"] * 2).backward(); }, {"'scale'", "engine.backward(loss)"}));
  const auto x = net.input().requires_grad_();
  EXPECT_TRUE(refuses([&] { torch::autograd::grad({score(net.through(x))}, {x}); },
                      {"layer4", "autograd::grad"}));
  twins.train();
}

TEST_P(Calls, ASecondThreadIsRefused) {
  Twins twins(five_layers, options());
  const auto x = twins.sharded->input();
  std::thread([&] {
    EXPECT_TRUE(refuses([&] { twins.sharded->through(x); }, {"second thread"}));
  }).join();
}

TEST_P(Calls, AnErrorNamesItsUnitAndOneInBackwardStopsTheEngine) {
  const auto failing = [](LayerImpl& self, const Tensors& in) {
    const auto y = dense(self, in[0]);
    if (in.size() == 2)
      y.register_hook([](const Tensor&) { throw std::runtime_error("the cause"); });
    return Tensors{y};
  };
  Twins twins(around(failing), options());
  auto& net = *twins.sharded;
  EXPECT_TRUE(refuses([&] { net.call(2, {net.input().t()}); },
                      {"[forward] in unit 'layer2'", "cannot be multiplied"}));
  twins.train();
  const auto loss = score(net.through(net.call(2, Tensors(2, first_two(net)))[0] * 2, {3}));
  EXPECT_TRUE(refuses([&] { twins.engine.backward(loss); }, {"[backward]", "layer2", "the cause"}));
  EXPECT_TRUE(
      refuses([&] { twins.engine.step(*twins.optimizer); }, {"earlier error", "the cause"}));
}

TEST_P(Calls, AnOutputThatTheUnitAlsoKeepsMayNotBeEdited) {
  Twins twins(around([](LayerImpl& self, const Tensors& in) {
                return Tensors{self.stash = dense(self, in[0])};
              }),
              options());
  twins.train([](const Pass& pass) {
    const auto output = pass.net.through(pass.net.input());
    pass.backward(score(output) + score(pass.net.layer(2).stash));
  });
  auto& net = *twins.sharded;
  EXPECT_TRUE(
      refuses<c10::Error>([&] { net.through(net.input(), {2}).mul_(2); }, {"layer2", "cloning"}));
}

}  // namespace
}  // namespace tandem::test
