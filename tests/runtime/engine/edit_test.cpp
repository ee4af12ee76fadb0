#include <torch/serialize.h>
#include <torch/utils.h>

#include <sstream>

#include "support/twins.h"

namespace tandem::test {
namespace {

std::string saved(const std::shared_ptr<Net>& net) {
  std::ostringstream stream;
  torch::save(net, stream);
  return stream.str();
}

TEST(Edit, WritesBehindTheEnginesBackAreRefused) {
  const auto refused = [](const std::function<void(Twins&)>& change, const std::string& words) {
    Twins twins(with_head);
    {
      const torch::NoGradGuard no_grad;
      change(twins);
    }
    return refuses(
        [&] {
          for (int step = 0; step < 2; ++step) {
            twins.engine.backward(score(twins.sharded->through(twins.sharded->input())));
            twins.engine.step(*twins.optimizer);
          }
        },
        {words, "behind the engine's back", "engine.edit"});
  };
  EXPECT_TRUE(refused([](Twins& twins) { (*twins.sharded)["head"].zero_(); }, "'head'"));
  EXPECT_TRUE(refused([](Twins& twins) { (*twins.sharded)["head"].data()[12][12] = 5; }, "data()"));
  EXPECT_TRUE(refused(
      [](Twins& twins) { (*twins.sharded)["layer3.bias"].set_data(twins.sharded->input()[0]); },
      "'layer3.bias'"));
  EXPECT_TRUE(
      refused([](Twins& twins) { twins.engine.parameters()[1].zero_(); }, "'layer0.weight'"));
}

TEST(Edit, ALoadOutsideItIsRefused) {
  const auto load = [](Twins& twins) {
    std::istringstream stream(saved(twins.plain));
    torch::load(twins.sharded, stream);
  };
  Twins with_units;
  EXPECT_TRUE(refuses<c10::Error>([&] { load(with_units); }, {"layer0", "engine.edit"}));
  Twins root_alone([](Net& net) { net.add("head", {kWidth, kWidth}); });
  load(root_alone);
  EXPECT_TRUE(refuses([&] { root_alone.accumulate(through_head); }, {"'head'", "torch::load"}));
}

TEST(Edit, ReadsAndWritesWholeWeightsAUnitAtATime) {
  Twins twins(with_head);
  twins.train(through_head, 1);
  int count = 0;
  twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
    EXPECT_LE(relative_error(whole, twins.masters.at(name)), 1e-5) << name;
    if (++count % 2 == 0) whole.mul_(0.5);
    if (count % 2 == 1) whole = whole * 0.5;
    (*twins.plain)[name].copy_(twins.masters.at(name).mul_(0.5));
  });
  EXPECT_EQ(count, 16);
  twins.train(through_head);
}

TEST(Edit, SavesAndLoadsWithLibtorchInFp32) {
  Twins source(with_head, {.engine = {.compute_dtype = torch::kBFloat16}});
  source.train(through_head, 1);
  std::stringstream stream;
  source.engine.edit(*source.sharded, [&] { stream << saved(source.sharded); });
  Twins target(with_head, {.engine = {.compute_dtype = torch::kBFloat16}});
  target.engine.edit(*target.sharded, [&] { torch::load(target.sharded, stream); });
  for (const auto& [name, master] : source.masters)
    EXPECT_TRUE(target.slice(name).equal(source.slice(name))) << name;
  const auto x = source.sharded->input();
  const auto output = [&](Net& net) { return net.through(x).mm(net["head"]); };
  EXPECT_TRUE(output(*target.sharded).equal(output(*source.sharded)));
}

TEST(Edit, AReadOrAFailureChangesNothing) {
  Twins twins(with_head);
  auto& engine = twins.engine;
  auto& layer = twins.sharded->layer(1);
  EXPECT_TRUE(refuses(
      [&] {
        engine.edit(layer, [&] {
          layer["bias"].zero_();
          layer["weight"].set_data(twins.sharded->input());
        });
      },
      {"layer1.weight", "[4, 17]"}));
  EXPECT_TRUE(
      refuses([&] { engine.edit(layer, [&] { twins.sharded->through(twins.sharded->input()); }); },
              {"inside engine.edit"}));
  EXPECT_TRUE(
      refuses([&] { engine.edit(*twins.plain, [] {}); }, {"not part of this engine's model"}));
  twins.train([&](const Pass& pass) {
    const auto loss = score(pass.net.through(pass.net.input()).mm(pass.net["head"]));
    if (&pass.net == twins.sharded.get()) engine.edit(pass.net, [&] { layer["weight"].sum(); });
    pass.backward(loss);
  });
}

TEST(Edit, AWriteToTheRootDuringAnotherModulesEditIsRefused) {
  for (const bool through_data : {false, true}) {
    Twins twins(with_head);
    auto& net = *twins.sharded;
    const auto change = [&] {
      net["layer0.bias"].zero_();
      (through_data ? net["head"].data() : net["head"]).zero_();
    };
    EXPECT_TRUE(
        refuses([&] { twins.engine.edit(net.layer(0), change); }, {"behind the engine's back"}));
  }
}

TEST(Edit, AUnitThatWritesToItsWeightsInForwardIsRefused) {
  for (const bool through_data : {false, true}) {
    Twins twins([&](Net& net) {
      net.push(dense_layer([=](LayerImpl& self, const Tensors& in) {
        (through_data ? self["weight"].data() : self["weight"].detach()).clamp_(-0.1, 0.1);
        return Tensors{dense(self, in[0])};
      }));
    });
    EXPECT_TRUE(refuses([&] { twins.accumulate(); }, {"layer0", "would be lost", "engine.edit"}));
  }
}

TEST(Edit, AParameterThatIsAddedAfterAttachIsRefused) {
  Twins twins;
  twins.accumulate();
  twins.sharded->add("adapter", {2});
  EXPECT_TRUE(refuses([&] { twins.engine.step(*twins.optimizer); }, {"'adapter'", "after attach"}));
}

}  // namespace
}  // namespace tandem::test
