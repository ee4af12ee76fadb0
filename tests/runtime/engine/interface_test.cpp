// The public interface as a user's program meets it, mistakes included.
#include <torch/nn.h>
#include <torch/utils.h>

#include <map>

#include "support/twins.h"
#include "tandem/tandem.h"

namespace tandem::test {
namespace {

struct Settings {
  double scale = 1;
};

struct BlockImpl : torch::nn::Module {
  using Output = std::tuple<Tensor, std::map<std::string, Tensor>, std::optional<Tensor>, int>;

  Output forward(const Tensor& x, const std::optional<Tensor>& extra = {},
                 const Settings& settings = {}, at::IntArrayRef shape = {-1, kWidth},
                 const int* pointer = nullptr) {
    const auto y = linear(x.reshape(shape)).tanh() * settings.scale + extra.value_or(x);
    return {y, {{"auxiliary", y.square().mean()}}, std::nullopt, pointer != nullptr ? *pointer : 7};
  }

  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(kWidth, kWidth));
};
TORCH_MODULE(Block);

struct ModelImpl : torch::nn::Module {
  ModelImpl(Engine& engine, bool recompute) {
    const UnitOptions options{.recompute = recompute};
    first = register_module("first", engine.shard(Block(), options));
    stack->push_back(engine.shard(torch::nn::Linear(kWidth, kWidth), options));
    stack->push_back(torch::nn::GELU());
    stack->push_back(
        engine.shard(torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})), options));
    list->push_back(engine.shard(Block(), options));
    inner = register_module(
        "inner",
        engine.shard(torch::nn::Sequential(torch::nn::Linear(kWidth, kWidth), torch::nn::Tanh()),
                     options));
    recurrent = register_module("recurrent", engine.shard(torch::nn::GRU(kWidth, kWidth), options));
    encoder = register_module(
        "encoder",
        engine.shard(torch::nn::TransformerEncoderLayer(
                         torch::nn::TransformerEncoderLayerOptions(kWidth, 1).dim_feedforward(8)),
                     options));
  }

  Tensor loss(const Tensor& input) {
    auto [x, extras, nothing, seven] = first(input);
    x = std::get<0>(first->forward(x, x * 2, Settings{3}, at::IntArrayRef({4, kWidth})));
    x = std::get<0>(
        list[0]->as<Sharded<Block>>()->forward(stack->forward(x), {}, {}, {-1, kWidth}, nullptr));
    x = encoder(std::get<0>(recurrent(inner(x).unsqueeze(1))));
    return score(x) + (extras.at("auxiliary") * seven);
  }

  Sharded<Block> first;
  torch::nn::Sequential stack = register_module("stack", torch::nn::Sequential());
  torch::nn::ModuleList list = register_module("list", torch::nn::ModuleList());
  Sharded<torch::nn::Sequential> inner;
  Sharded<torch::nn::GRU> recurrent;
  Sharded<torch::nn::TransformerEncoderLayer> encoder;
};
TORCH_MODULE(Model);

Tensor rows() { return torch::randn({4, kWidth}).to(device(world())); }

TEST(Sharded, WorksInContainersWithStockModulesAndAnyArguments) {
  for (const bool recompute : {false, true}) {
    const auto report = verify(
        world(), [&](Engine& engine) { return Model(engine, recompute); },
        [](Model& model) { return model->loss(rows()); }, {.tolerance = 1e-5});
    EXPECT_TRUE(report) << report.message;
  }
}

TEST(Sharded, AddsNoLevelToNamesAndRefusesABypass) {
  Engine engine(world());
  Model model(engine, true);
  EXPECT_TRUE(refuses([&] { model->first(rows()); }, {"engine.attach(model) first"}));
  EXPECT_FALSE(engine.is_attached());
  engine.attach(*model);
  EXPECT_TRUE(engine.is_attached());
  EXPECT_TRUE(model->named_parameters().contains("list.0.linear.weight"));
  EXPECT_EQ(model->stack[0]->name(), "torch::nn::LinearImpl");

  EXPECT_TRUE(refuses<c10::Error>([&] { model->first->linear(rows()); },
                                  {"unit 'first'", "Call the Sharded module"}));
  EXPECT_TRUE(refuses<c10::Error>([&] { model->list[0]->as<Block>()->forward(rows()); },
                                  {"unit 'list.0'"}));
  EXPECT_TRUE(refuses<c10::Error>([&] { model->first->to(torch::kDouble); },
                                  {"leave the device and dtype"}));
  const int number = 1;
  EXPECT_TRUE(refuses([&] { model->first->forward(rows(), {}, {}, {-1, kWidth}, &number); },
                      {"'first'", "pointer"}));
}

TEST(Sharded, MistakesInBuildingAreNamed) {
  Engine engine(world());
  const auto unit = engine.shard(Block());
  EXPECT_TRUE(
      refuses([&] { engine.shard(torch::nn::Sequential(engine.shard(torch::nn::Linear(2, 2)))); },
              {"do not nest"}));
  EXPECT_TRUE(refuses<c10::Error>([&] { torch::nn::init::zeros_(unit->linear->weight); },
                                  {"Initialise a module before"}));
  const torch::nn::Linear wide(2, 2);
  wide->weight.set_data(wide->weight.to(torch::kDouble));
  EXPECT_TRUE(refuses([&] { engine.shard(wide); }, {"'weight'", "Double"}));
  EXPECT_TRUE(refuses([&] { engine.parameters(); }, {"attach"}));
  torch::nn::Module forgetful;
  EXPECT_TRUE(refuses([&] { engine.attach(forgetful); }, {"Register what shard returns"}));
  EXPECT_TRUE(refuses([] { Engine(world(), {.compute_dtype = torch::kDouble}); },
                      {"compute_dtype is Double"}));
  EXPECT_TRUE(refuses([] { Engine(world(), {.max_grad_norm = -1}); }, {"max_grad_norm is -1"}));
}

TEST(Sharded, MistakesInTheLoopAreNamed) {
  auto twins = std::make_unique<Twins>();
  auto& engine = twins->engine;
  const auto net = twins->sharded;
  const auto output = net->through(net->input());
  EXPECT_TRUE(refuses([&] { engine.attach(*net); }, {"already"}));
  EXPECT_TRUE(refuses([&] { engine.shard(Block()); }, {"already"}));
  EXPECT_TRUE(refuses([&] { engine.backward(output); }, {"shape [4, 17]"}));
  EXPECT_TRUE(
      refuses([&] { engine.backward(output.sum().detach()); }, {"does not require a gradient"}));
  EXPECT_TRUE(refuses([&] { engine.backward(output.sum(), -1); }, {"weight is -1"}));
  engine.backward(net->through(net->input()).sum());
  engine.finish_gradients();
  EXPECT_TRUE(refuses([&] { engine.backward(output.sum()); }, {"call step first"}));
  twins.reset();
  EXPECT_TRUE(refuses([&] { net->through(net->input()); }, {"after its Engine was destroyed"}));
}

TEST(TwoEngines, AFrozenOneGivesTargetsAndPassesGradientsOn) {
  Twins critic(with_head);
  Twins twins;
  const auto run = [&](const Pass& pass) {
    auto& other = &pass.net == twins.sharded.get() ? *critic.sharded : *critic.plain;
    const auto x = pass.net.input();
    const auto target = [&] {
      const torch::NoGradGuard no_grad;
      return other.through(x);
    }();
    const auto critic_output = other.through(pass.net.through(x, {0, 1, 2})).mm(other["head"]);
    pass.backward(score(pass.net.through(critic_output, {3, 4}) - target));
  };
  const auto set_trained = [&](bool trained) {
    critic.both([&](Net& net) {
      for (const auto& parameter : net.parameters()) parameter.set_requires_grad(trained);
    });
  };
  for (int round = 0; round < 2; ++round) {
    set_trained(false);
    twins.train(run);
    set_trained(true);
    critic.train(through_head);
  }
  EXPECT_TRUE(refuses([&] { twins.accumulate(run); }, {"'head'", "freeze a model"}));
}

TEST(Verify, NamesTheFirstParameterWhoseGradientDiffers) {
  const auto build = [](Engine& engine) {
    auto net = std::make_shared<Net>(&engine, true, torch::kFloat);
    net->add("head", {kWidth, kWidth});
    // State that is no registered buffer has moved on by the time of the recomputation.
    net->push(dense_layer([calls = 0](LayerImpl& self, const Tensors& in) mutable {
      return Tensors{dense(self, in[0]) * ++calls};
    }));
    net->fill(3);
    return net;
  };
  const auto report = verify(world(), build, [](const auto& net) {
    return score(net->through(net->input()).mm((*net)["head"]));
  });
  EXPECT_FALSE(report);
  EXPECT_EQ(report.parameter, "layer0.weight");
  EXPECT_NEAR(report.error, 1, 1e-4);
  EXPECT_THAT(report.message, testing::HasSubstr("'layer0.weight' differs"));
}

// The sharded run's loss comes first. `change` stands for a fault, or for another kernel's
// rounding.
VerifyReport verify_changed(const std::function<void(Net&, Tensor& hidden)>& change,
                            const EngineOptions& options) {
  const auto build = [](Engine& engine) {
    auto net = std::make_shared<Net>(&engine, false, engine.compute_dtype());
    net->add("weight", {kWidth, kWidth});
    net->add("bias", {kWidth});
    net->fill(2);
    return net;
  };
  bool is_sharded = true;
  const auto loss = [&](const auto& net) {
    auto hidden = torch::linear(net->input(64), (*net)["weight"], (*net)["bias"]);
    if (std::exchange(is_sharded, false)) change(*net, hidden);
    // As before a BatchNorm, the gradient of the bias is zero but for rounding.
    return score(net->through(hidden - hidden.mean(0)));
  };
  return verify(world(), build, loss, {.engine = options});
}

constexpr std::pair<EngineOptions, double> kPrecisionsAndFaults[] = {
    {{}, 0x1p-10},
    {{.reduce_dtype = torch::kBFloat16}, 0.1},
    {{.compute_dtype = torch::kBFloat16}, 0.2}};

TEST(Verify, PassesOtherRoundingAlsoOfAGradientThatCancels) {
  for (const auto& [options, fault] : kPrecisionsAndFaults) {
    const auto report =
        verify_changed([](Net&, Tensor& hidden) { hidden = hidden * 3 / 3; }, options);
    EXPECT_TRUE(report) << report.message;
    EXPECT_GT(report.error, 0);
  }
}

TEST(Verify, CatchesASlightlyWrongGradientInEachPrecision) {
  for (const auto& [options, size] : kPrecisionsAndFaults) {
    const double fault = size;
    const auto scale = [&](Net& net, Tensor&) {
      net["weight"].register_hook([=](const Tensor& gradient) { return gradient * (1 + fault); });
    };
    const auto report = verify_changed(scale, options);
    EXPECT_FALSE(report);
    EXPECT_EQ(report.parameter, "weight");
    EXPECT_NEAR(report.error, fault, fault / 10);

    // The elements of the weight's gradient are about 30.
    const auto shift = [&](Net& net, Tensor&) {
      net["bias"].register_hook([=](const Tensor& gradient) { return gradient + (30 * fault); });
    };
    const auto cancelling = verify_changed(shift, options);
    EXPECT_FALSE(cancelling);
    EXPECT_EQ(cancelling.parameter, "bias");
  }
}

TEST(Verify, TurnsTf32OffAndBackOnAlsoAfterAnError) {
  auto& context = at::globalContext();
  const auto uses_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  context.setAllowTF32CuBLAS(true);
  const auto look = [&](Net&, Tensor&) {
    for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
      EXPECT_FALSE(uses_tf32(op));
    EXPECT_FALSE(context.allowTF32CuBLAS());
    throw Error("the loss failed");
  };
  EXPECT_TRUE(refuses([&] { verify_changed(look, {}); }, {"the loss failed"}));
  EXPECT_TRUE(context.allowTF32CuBLAS());
  EXPECT_TRUE(context.allowTF32CuDNN());
  context.setAllowTF32CuBLAS(false);
}

TEST(Collectives, WorkOnUsersTensors) {
  const int ranks = world().size();
  for (const auto dtype :
       {torch::kBFloat16, torch::kFloat, torch::kDouble, torch::kInt, torch::kLong}) {
    for (const auto where : {at::Device(torch::kCPU), device(world())}) {
      const auto reduced = [&](ReduceOp op) {
        const auto whole =
            torch::full({2, 3}, world().rank() + 1, torch::dtype(dtype).device(where));
        all_reduce(world(), whole.select(1, 1), op);
        EXPECT_EQ(whole[1][0].item<int>(), world().rank() + 1) << "outside the view";
        return whole[1][1].item<double>();
      };
      EXPECT_EQ(reduced(ReduceOp::kSum), ranks * (ranks + 1) / 2);
      EXPECT_EQ(reduced(ReduceOp::kMax), ranks);
      EXPECT_EQ(reduced(ReduceOp::kMin), 1);
      if (c10::isFloatingType(dtype)) {
        EXPECT_EQ(reduced(ReduceOp::kMean), (ranks + 1) / 2.0);
      }
    }
  }
  const auto flags = torch::tensor({is_last_rank(), false});
  broadcast(world(), flags, ranks - 1);
  EXPECT_TRUE(flags.equal(torch::tensor({true, false})));
  EXPECT_TRUE(refuses([&] { broadcast(world(), flags, ranks); }, {"root is"}));
  if (ranks > 1) {
    EXPECT_TRUE(refuses([] { all_reduce(world(), torch::zeros({is_last_rank() ? 3 : 2})); },
                        {"shape [2]", "shape [3]"}));
  }
}

TEST(Collectives, MaxOverRanksTakesEachValuesLargestAndRefusesUnequalCounts) {
  const double rank = world().rank();
  EXPECT_THAT(max_over_ranks(world(), {rank, -rank, rank == 0 ? NAN : 1.0}),
              testing::ElementsAre(world().size() - 1, 0, testing::IsNan()));
  if (world().size() == 1) return;
  EXPECT_TRUE(refuses([] { max_over_ranks(world(), std::vector<double>(is_last_rank() ? 2 : 1)); },
                      {"rank 0 has 1 value", "has 2"}));
}

TEST(Verify, TakesAModelThatLoadsItsWeightsInAnyDtype) {
  const auto build = [](Engine& engine) {
    auto net = std::make_shared<Net>(&engine, false, engine.compute_dtype());
    convolutions(*net);
    engine.attach(*net);
    engine.edit(*net, [](const std::string&, Tensor& whole) { whole.add_(0.1); });
    return net;
  };
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto report =
        verify(world(), build, [](const auto& net) { return score(on_images(*net)); },
               {.engine = {.compute_dtype = dtype}});
    EXPECT_TRUE(report) << report.message;
  }
}

TEST(TwoEngines, MayBothExistBeforeEitherModelIsBuilt) {
  Engine first(world());
  Engine second(world());
  const Model one(first, false);
  first.attach(*one.ptr());
  const Model other(second, false);
  second.attach(*other.ptr());  // throws if the ranks built it from different random states
  const auto draws = torch::rand({1}).repeat({2}) * torch::tensor({1, -1});
  all_reduce(world(), draws, ReduceOp::kMax);
  EXPECT_EQ(draws.sum().item<float>() > 0, world().size() > 1)
      << "whether the ranks now draw differently";
}

TEST(Deterministic, HoldsLibtorchsSettingsUntilTheLastSuchEngineGoes) {
  auto& context = at::globalContext();
  const auto settings = [&] {
    return std::vector{context.deterministicAlgorithms(), context.deterministicCuDNN(),
                       context.deterministicAlgorithmsWarnOnly(), context.benchmarkCuDNN(),
                       context.deterministicFillUninitializedMemory()};
  };
  context.setDeterministicAlgorithms(false, true);
  context.setBenchmarkCuDNN(true);
  const auto before = settings();
  const Engine plain(world());
  EXPECT_EQ(settings(), before);
  auto first = std::make_unique<Engine>(world(), EngineOptions{.deterministic = true});
  auto second = std::make_unique<Engine>(world(), EngineOptions{.deterministic = true});
  first.reset();
  EXPECT_THAT(settings(), testing::ElementsAre(true, true, false, false, false));
  second.reset();
  EXPECT_EQ(settings(), before);
  context.setDeterministicAlgorithms(false, false);
  context.setBenchmarkCuDNN(false);
}

TEST(Deterministic, IsSetOnAllRanksOrOnNone) {
  if (world().size() == 1) GTEST_SKIP() << "needs two ranks";
  EXPECT_TRUE(refuses([] { Twins(five_layers, {.engine = {.deterministic = is_last_rank()}}); },
                      {"the ranks differ", "deterministic"}));
}

}  // namespace
}  // namespace tandem::test
