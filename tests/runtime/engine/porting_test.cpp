// Habits from plain libtorch. Each gives libtorch's result, or an error with the remedy.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "engine/engine_state.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

namespace optim = torch::optim;
using torch::nn::utils::clip_grad_norm_;

/// Every rank has a part of its "head".
void root_alone(Net& net) { net.add("head", {kWidth, 64}); }

Tensor output(Net& net) { return net.through(net.input()).mm(net["head"]); }

constexpr auto kStockSgd = [](const auto& parameters, bool) {
  return std::make_shared<optim::SGD>(slices_of(parameters), 0.01);
};

constexpr void (*kWrites[])(const Tensor&) = {
    [](const Tensor& slice) { slice.detach().mul_(2); },
    [](const Tensor& slice) { slice.data().mul_(2); },
    [](const Tensor& slice) { slice.view({-1}).data().neg_(); },
    [](const Tensor& slice) { slice.set_data(slice.detach() * 2); },
    [](const Tensor& slice) {
      torch::from_blob(slice.data_ptr(), {slice.numel()}, slice.device()).add_(1);
    }};

TEST(Porting, AForwardAfterAWriteToTheSlicesIsRefused) {
  const auto build = [](Net& net) {
    root_alone(net);
    const auto layer = dense_layer();
    layer->add("large", {64, 64});  // so that every rank has a part of it
    net.push(layer);
  };
  for (const auto& write : kWrites) {
    for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
      for (const std::string name : {"head", "layer0.large"}) {
        Twins twins(build, {.engine = {.compute_dtype = dtype}});
        twins.train(through_head, 1);
        for (const auto& parameter : twins.engine.named_parameters()) {
          if (parameter.name == name) write(parameter.slice);
        }
        auto& net = *twins.sharded;
        if (name == "head") {  // which takes no call of the engine
          const torch::NoGradGuard no_grad;
          EXPECT_TRUE(refuses([&] { net.input().mm(net["head"]); }, {"engine.edit_slices"}));
        }
        const c10::InferenceMode inference;
        EXPECT_TRUE(refuses([&] { net.through(net.input()); }, {"engine.edit_slices"}));
      }
    }
  }
}

TEST(Porting, ASwapThroughDataThatIsUndoneIsRefusedAtTheEnginesNextCall) {
  Twins twins(root_alone);
  for (int swap = 0; swap < 2; ++swap) twins.engine.parameters()[0].data().neg_();
  EXPECT_TRUE(refuses([&] { twins.engine.step(*twins.optimizer); }, {"engine.edit_slices"}));
}

TEST(Porting, APointerToASliceMayBeReadButALaterWriteThroughItIsRefused) {
  Twins twins(root_alone);
  const auto slice = twins.slice("head");
  const auto kept = torch::from_blob(slice.data_ptr(), {slice.numel()}, slice.device());
  twins.train(through_head);
  EXPECT_TRUE(kept.equal(slice));
  kept[0] += 1;
  EXPECT_TRUE(refuses([&] { twins.expect_same(output); }, {"a pointer", "engine.edit_slices"}));
}

TEST(Porting, AMovingAverageIsSwappedInAndOutWithEditSlices) {
  for (const auto& options : {EngineOptions{}, EngineOptions{.compute_dtype = torch::kBFloat16},
                              EngineOptions{.weight_buffers = kAllUnits, .shard_size = 1}}) {
    Twins twins(with_head, {.engine = options});
    const auto swap = [](const Tensor& weight, Tensor& other) {
      const auto held = weight.detach().clone();
      weight.data().copy_(other);
      other = held;
    };
    std::map<std::string, Tensor> averages;
    std::map<std::string, Tensor> plain_averages;
    for (const auto& [name, master] : twins.masters) {
      averages[name] = twins.slice(name).clone();
      plain_averages[name] = master.clone();
    }
    twins.train(through_head, 2);
    for (int round = 0; round < 2; ++round) {
      twins.expect_same(output);
      twins.engine.edit_slices([&] {
        for (auto& [name, average] : averages) swap(twins.slice(name), average);
      });
      for (auto& [name, master] : twins.masters) {
        swap(master, plain_averages[name]);
        (*twins.plain)[name].data().copy_(master);
      }
      twins.expect_same(output);
    }
    twins.train(through_head, 2);
  }
}

TEST(Porting, EditSlicesRefusesWritesThatWouldBeLost) {
  const auto refused = [](const std::function<void(Twins&)>& change, const char* words) {
    Twins twins(root_alone, {.engine = {.compute_dtype = torch::kBFloat16}});
    return refuses([&] { twins.engine.edit_slices([&] { change(twins); }); }, {words});
  };
  EXPECT_TRUE(refused([](Twins& twins) { kWrites[3](twins.engine.parameters()[0]); }, "set_data"));
  EXPECT_TRUE(refused([](Twins& twins) { (*twins.sharded)["head"].zero_(); }, "'head'"));
  EXPECT_TRUE(refused([](Twins& twins) { (*twins.sharded)["head"].data().zero_(); }, "data()"));

  Twins twins(root_alone);
  EXPECT_TRUE(
      refuses([&] { twins.engine.edit(*twins.sharded, [&] { kWrites[1](twins.slice("head")); }); },
              {"engine.edit_slices"}));
}

TEST(Porting, ReadingWeightsAndSlicesTakesNoChecksum) {
  Twins twins([](Net& net) {
    with_head(net);
    net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{
          nn::linear(nn::rms_norm(in[0], self["gain"], 1e-5), self["weight"], self["bias"])};
    }));
  });
  for (int step = 0; step < 2; ++step) {
    twins.engine.backward(score(output(*twins.sharded)));
    twins.engine.step(*twins.optimizer);
    for (const auto& slice : twins.engine.parameters())
      torch::zeros_like(slice).lerp_(slice.detach(), 0.1).cpu();
  }
  for (const auto& unit : twins.engine.state().model().units())
    EXPECT_FALSE(unit->takes_checksums()) << unit->name();
}

TEST(Porting, AWriteThroughDataInALaterForwardIsRefused) {
  for (const bool trains : {false, true}) {
    bool writes = false;
    Twins twins([&](Net& net) {
      net.push(dense_layer([&](LayerImpl& self, const Tensors& in) {
        if (writes || !trains) self["weight"].data().mul_(writes ? 0.5 : 1);
        return Tensors{dense(self, in[0])};
      }));
    });
    twins.train();
    writes = true;
    const torch::AutoGradMode mode(trains);
    EXPECT_TRUE(refuses([&] { twins.sharded->through(twins.sharded->input()); },
                        {"layer0", "data()", "engine.edit"}));
  }
}

TEST(Porting, AWriteInForwardIsRefusedAlsoAfterHarmlessPointers) {
  bool writes = false;
  Twins twins([&](Net& net) {
    net.push(dense_layer([&](LayerImpl& self, const Tensors& in) {
      self["weight"].data().mul_(writes ? 0.5 : 1);
      return Tensors{dense(self, in[0])};
    }));
  });
  const auto train = [&] {
    for (int step = 0; step < 2; ++step) {  // on a GPU the host learns of a step during the next
      twins.engine.backward(score(twins.sharded->through(twins.sharded->input())));
      twins.engine.step(*twins.optimizer);
    }
  };
  train();
  writes = true;
  EXPECT_TRUE(refuses(train, {"data()", "would be lost"}));
}

TEST(Porting, ScalingTheRootByAPowerOfTwoThroughDataIsRefused) {
  Twins twins([](Net& net) { net.add("head", {kWidth, 512 * 6 * 4}); });
  (*twins.sharded)["head"].data().mul_(2);
  EXPECT_TRUE(refuses([&] { twins.engine.edit(*twins.sharded, [] {}); }, {"data()"}));
}

TEST(Porting, LibtorchsClippingStepAndZeroGradAreRefusedWhileTheEngineHoldsTheGradients) {
  Twins twins(with_head, {.optimizer = kStockSgd});
  auto& net = *twins.sharded;
  optim::SGD over_the_model(net.parameters(), 0.1);
  for (int step = 0; step < 2; ++step) {
    net.zero_grad();
    twins.optimizer->zero_grad();
    twins.accumulate(through_head);
    for (const auto& tensors : {net.parameters(), twins.engine.parameters()})
      EXPECT_TRUE(refuses([&] { clip_grad_norm_(tensors, 1); }, {"'head'", "max_grad_norm"}));
    for (auto* each : {twins.optimizer.get(), static_cast<optim::Optimizer*>(&over_the_model)}) {
      EXPECT_TRUE(refuses([&] { each->step(); }, {"engine.step(optimizer)"}));
      EXPECT_TRUE(refuses([&] { each->zero_grad(); }, {"Leave zero_grad out"}));
    }
    twins.step(step == 0);  // none of that did any harm
  }
  twins.accumulate(through_head);
  twins.engine.finish_gradients();
  EXPECT_TRUE(refuses([&] { clip_grad_norm_(net.parameters(), 1); }, {"max_grad_norm"}));
  twins.optimizer->step();
  EXPECT_TRUE(refuses([&] { output(net); }, {"engine.step(optimizer)"}));
}

TEST(Porting, ClippingByOneRanksNormIsRefusedEvenWhereItScalesNothing) {
  for (const double limit : {0.1, 1e30}) {
    for (const int shard_size : {0, 1}) {
      Twins twins(five_layers, {.engine = {.shard_size = shard_size}});
      twins.accumulate();
      twins.engine.finish_gradients();
      const double norm = clip_grad_norm_(twins.engine.parameters(), limit);
      if (shard_size == 0 && world().size() > 1) {
        EXPECT_TRUE(refuses([&] { twins.engine.step(*twins.optimizer); },
                            {"clip_grad_norm_", "max_grad_norm"}));
      } else {  // the slices are whole
        const double clipped = std::min(norm, limit);
        EXPECT_NEAR(twins.engine.step(*twins.optimizer).grad_norm(), clipped, 1e-5 * clipped);
      }
    }
  }
}

TEST(Porting, ClippingByValueOrByTheSummedNormWorks) {
  Twins twins;
  const auto slices = twins.engine.parameters();
  twins.accumulate();
  twins.engine.finish_gradients();
  torch::nn::utils::clip_grad_value_(slices, 0.5);
  auto squares = torch::zeros({}, twins.engine.device());
  for (const auto& slice : slices) squares += slice.grad().norm().square();
  all_reduce(world(), squares);
  for (const auto& slice : slices) slice.grad().div_(squares.sqrt());
  EXPECT_NEAR(twins.engine.step(*twins.optimizer).grad_norm(), 1, 1e-5);
}

TEST(Porting, ClippingByAPlainNumberIsRefusedOnlyIfTheRanksDiffer) {
  for (const int difference : {0, 1}) {
    Twins twins;
    twins.accumulate();
    twins.engine.finish_gradients();
    for (const auto& slice : twins.engine.parameters()) slice.grad().norm();
    for (const auto& slice : twins.engine.parameters())
      slice.grad().div_(2 + (difference * world().rank()));
    const auto step = [&] { twins.engine.step(*twins.optimizer); };
    if (difference == 0 || world().size() == 1) {
      EXPECT_NO_THROW(step());
    } else {
      EXPECT_TRUE(refuses(step, {"rank 1 has gradients scaled with 3", "max_grad_norm"}));
    }
  }
}

using Groups = std::vector<optim::OptimizerParamGroup>;

optim::OptimizerParamGroup group_of(Tensors slices, double decay) {
  return {std::move(slices),
          std::make_unique<optim::AdamWOptions>(optim::AdamWOptions().weight_decay(decay))};
}

void step_with(const std::function<Groups(const Tensors&)>& sort) {
  Twins twins;
  const auto slices = twins.engine.parameters();
  twins.expect_same([](Net& net) { return net.through(net.input()); });
  AdamW optimizer(sort(slices));
  twins.accumulate();
  twins.engine.step(optimizer);
}

TEST(Porting, GroupsThatAreChosenByTheSlicesDimensionsAreRefused) {
  const auto two_groups = [](const auto& is_matrix, bool keeps_empty) {
    return [=](const Tensors& slices) {
      Tensors sorted[2];
      for (const auto& slice : slices) sorted[is_matrix(slice) ? 1 : 0].push_back(slice);
      Groups groups = {group_of(sorted[0], 0)};
      if (keeps_empty || !sorted[1].empty()) groups.push_back(group_of(sorted[1], 0.1));
      return groups;
    };
  };
  const auto by_dim = [](const Tensor& slice) { return slice.dim() >= 2; };
  const std::function<Groups(const Tensors&)> mistakes[] = {
      two_groups(by_dim, true),
      two_groups(by_dim, false),
      two_groups([](const Tensor& slice) { return slice.sizes().size() > 1; }, true),
      two_groups([](const Tensor& slice) { return slice.ndimension() > slice.clone().dim(); },
                 true),
      [&](const Tensors& slices) {
        auto groups = two_groups(by_dim, true)(Tensors(slices.begin(), slices.end() - 1));
        groups.push_back(group_of({slices.back()}, 0.01));
        return groups;
      },
      [&](const Tensors& slices) {
        Groups groups;
        for (const auto& slice : slices) groups.push_back(group_of({slice}, by_dim(slice) ? 1 : 0));
        return groups;
      }};
  for (const auto& sort : mistakes) {
    EXPECT_TRUE(refuses([&] { step_with(sort); },
                        {"dim()", "'layer0.weight' has shape [17, 17]", "named_parameters()"}));
  }
}

TEST(Porting, OtherLooksAtTheSlicesAreNotTakenForThat) {
  EXPECT_NO_THROW(step_with([](const Tensors& slices) {
    torch::cat(slices);
    for (const auto& slice : slices) slice.flatten();
    for (const auto& slice : slices) slice.accessor<float, 1>();
    for (const auto& slice : slices) slice.index({torch::indexing::Slice(0, 1)});
    for (const auto& slice : slices) EXPECT_EQ(slice.sizes()[0], slice.size(-1));
    return Groups{group_of(slices, 0)};
  }));
  EXPECT_NO_THROW(step_with([](const Tensors& slices) {
    torch::cat(slices);
    return Groups{group_of(slices, 0), group_of({}, 0.1)};
  }));
  EXPECT_NO_THROW(step_with([](const Tensors& slices) {
    for (const auto& slice : slices) torch::zeros(slice.sizes());
    return Groups{group_of(slices, 0.1), group_of({}, 0)};
  }));
}

TEST(Porting, APenaltyOnTheSlicesIsRefusedInTheLossAndWorksAfterFinishGradients) {
  Twins twins(with_head);
  const auto slices = twins.engine.parameters();
  const auto penalty = [&] { return torch::cat(slices).square().sum(); };
  const std::initializer_list<std::string> words = {"engine.parameters()", "finish_gradients"};
  EXPECT_TRUE(
      refuses([&] { twins.engine.backward(score(output(*twins.sharded)) + penalty()); }, words));
  EXPECT_TRUE(refuses([&] { penalty().backward(); }, words));

  twins.accumulate(through_head);
  twins.engine.finish_gradients();
  penalty().backward();
  for (const auto& [name, master] : twins.masters) master.grad().add_(master, 2 * world().size());
  twins.step();
}

TEST(Porting, AViewOfAUnitsWeightsThatIsKeptWorksOnlyInItsForward) {
  Twins twins([](Net& net) {
    net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
      if (!self.stash.defined()) self.stash = self["weight"].detach().t();
      return Tensors{dense(self, in[0].mm(self.stash))};
    }));
    net.fill(4);
  });
  twins.train();
  const torch::NoGradGuard no_grad;
  const auto& view = twins.sharded->layer(0).stash;
  const std::function<void()> uses[] = {[&] { view.sum(); }, [&] { view.data().zero_(); },
                                        [&] { view.const_data_ptr(); }};
  for (const auto& use : uses)
    EXPECT_TRUE(refuses<c10::Error>(use, {"unit 'layer0'", "clone a view"}));
}

TEST(Porting, AViewFromBeforeShardingIsRefusedOnceTheWeightsHaveChanged) {
  Tensor copy;
  Twins twins([&](Net& net) {
    copy = net.add("head", {kWidth, kWidth}).detach().clone();
    net.stash = net["head"].t();
    const auto layer = dense_layer();
    layer->stash = (*layer)["bias"].data();
    net.push(layer);
  });
  auto& net = *twins.sharded;
  EXPECT_TRUE(net.stash.t().equal(copy));
  twins.train(through_head, 1);
  EXPECT_TRUE(refuses<c10::Error>([&] { net.stash.sum(); }, {"'head'", "anew in forward"}));
  EXPECT_TRUE(refuses<c10::Error>([&] { net.layer(0).stash.sum(); }, {"'layer0.bias'"}));
}

TEST(Porting, AWriteToAViewFromBeforeAttachIsRefused) {
  Twins twins([](Net& net) {
    net.stash = net.add("head", {kWidth, kWidth}).detach()[0];
    net.fill(1);
  });
  twins.sharded->stash.zero_();
  EXPECT_TRUE(refuses([&] { output(*twins.sharded); }, {"a view of 'head'", "engine.edit"}));
}

TEST(Porting, MemoryThatIsFrozenOrHoldsMoreThanParametersStaysUsable) {
  const auto all = torch::ones({2, kWidth, kWidth});
  const auto table = torch::ones({kWidth});
  Twins twins([&](Net& net) {
    net.register_parameter("head", all[0].detach());
    net.register_parameter("table", table.detach(), false);
  });
  twins.accumulate(through_head);
  twins.engine.step(*twins.optimizer);
  EXPECT_EQ(all[1].sum().item<float>(), kWidth * kWidth);
  EXPECT_EQ(table.sum().item<float>(), kWidth);
}

}  // namespace
}  // namespace tandem::test
