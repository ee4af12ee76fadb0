#include <torch/utils.h>

#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

TEST(Buffers, BatchNormKeepsEachRanksStatisticsAndUpdatesThemOncePerMicroBatch) {
  for (const bool recompute : {false, true}) {
    Twins twins(convolutions, {.recompute = recompute});
    twins.train([](const Pass& pass) {
      const auto loss = score(on_images(pass.net));
      pass.net.eval();  // must not reach the recomputation
      pass.backward(loss);
      EXPECT_FALSE(pass.net.layer(0).is_training());
      pass.net.train();
    });
    twins.expect_same([](Net& net) { return net["layer3.stack.1.running_var"]; });
    EXPECT_EQ((*twins.sharded)["layer3.stack.1.num_batches_tracked"].item<std::int64_t>(), 6);
    twins.both([](Net& net) { net.eval(); });
    twins.expect_same(on_images);
  }
}

TEST(Recompute, SeesABufferAsItWasAtTheCall) {
  const auto build = [](Net& net) {
    for (int i = 0; i < 5; ++i) {
      const auto layer = dense_layer([](LayerImpl& self, const Tensors& in) {
        return Tensors{dense(self, in[0] * self["calls"].add_(0.1).clone())};
      });
      layer->register_buffer("calls", torch::ones({}));
      net.push(layer);
    }
  };
  Twins(build, {.recompute = true}).train([](const Pass& pass) {
    pass.backward(score(pass.net.through(pass.net.input(), {0, 1, 0, 2, 0})));
  });
}

TEST(Recompute, ReplaysDropoutAndLeavesTheGeneratorWhereItWas) {
  const auto build = [](Net& net) {
    for (int i = 0; i < 5; ++i) {
      net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
        return Tensors{torch::dropout(dense(self, in[0]), 0.5, true)};
      }));
    }
  };
  Twins twins(build, {.recompute = true});
  std::map<const Net*, Tensor> next_draw;
  twins.train([&](const Pass& pass) {
    straight_through(pass);
    if (pass.rank == world().rank()) next_draw[&pass.net] = torch::rand({4}, device(world()));
  });
  EXPECT_TRUE(next_draw[twins.sharded.get()].equal(next_draw[twins.plain.get()]));
}

TEST(Recompute, LowersThePeakAndAddsNoGather) {
  const auto measure = [](bool recompute) {
    const auto deep = [](LayerImpl& self, const Tensors& in) {
      return Tensors{dense(self, dense(self, dense(self, in[0])))};
    };
    Twins twins(
        [&](Net& net) {
          while (net.size() < 8) net.push(dense_layer(deep));
        },
        {.recompute = recompute});
    const auto x = twins.sharded->input(2000);
    const auto memory =
        measure_device_tensors([&] { twins.engine.backward(twins.sharded->through(x).sum()); });
    twins.engine.step(*twins.optimizer);
    EXPECT_EQ(twins.watch->seen(detail::Operation::Kind::kGather).size(),
              world().size() > 1 ? (2 * 8) - 2 : 0);
    return memory.peak;
  };
  EXPECT_LT(measure(true), measure(false) / 2);
}

TEST(Recompute, RefusesWhatItCouldNotRunAgain) {
  const auto build = [](Net& net) {
    net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{dense(self, in[0]) * self.stash};
    }));
    net.push(dense_layer(
        [](LayerImpl& self, const Tensors& in) { return Tensors{dense(self, in[0] * 2)}; }));
  };
  Twins twins(build, {.recompute = true});
  auto& net = *twins.sharded;
  const auto leaf = net.input().requires_grad_();
  for (const auto& hidden : {leaf, leaf * 2}) {
    net.layer(0).stash = hidden;
    EXPECT_TRUE(refuses([&] { net.through(net.input(), {0}); }, {"layer0", "among its arguments"}));
  }
  auto x = leaf * 2;
  x += net.through(x, {1});
  EXPECT_TRUE(refuses([&] { twins.engine.backward(score(x)); }, {"layer1", "edited in place"}));
}

TEST(Recompute, ReplaysALargeBufferThatIsWrittenThroughData) {
  const auto build = [](Net& net) {
    const auto layer = dense_layer([](LayerImpl& self, const Tensors& in) {
      const auto scale = self["queue"].mean();
      self["queue"].data().add_(0.5);
      return Tensors{dense(self, in[0] * scale)};
    });
    layer->register_buffer("queue", torch::ones({300, 300}));
    net.push(layer);
  };
  Twins(build, {.recompute = true}).train();
}

TEST(Recompute, KeepsOnlyArgumentsThatAreValues) {
  using detail::points_elsewhere;
  Tensor tensor;
  EXPECT_TRUE(points_elsewhere(std::tie(tensor, tensor)));
  EXPECT_TRUE(points_elsewhere(std::optional(std::string_view("text"))));
  EXPECT_TRUE(points_elsewhere(std::vector{std::make_shared<int>()}));
  EXPECT_TRUE(points_elsewhere(std::optional(at::globalContext().defaultGenerator(at::kCPU))));
  EXPECT_FALSE(points_elsewhere(std::tuple(Tensors{tensor}, std::string("text"),
                                           std::map<int, Tensor>{{1, tensor}},
                                           std::make_shared<const int>())));
}

}  // namespace
}  // namespace tandem::test
