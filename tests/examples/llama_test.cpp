#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include "setup.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

void copy_weights(const Engine& from, torch::nn::Module& to) {
  const auto whole = to.named_parameters();
  for (const auto& [name, shape, begin, end, slice] : from.named_parameters()) {
    const auto weights = whole[name].detach().view(-1).zero_();
    weights.slice(0, begin, end).copy_(slice.detach());
    all_reduce(world(), weights);
  }
}

TEST(Llama, EveryGradientAndWeightMatchesOnePlainProcess) {
  using llama::Layers;
  for (const auto& [tied, layers, by_layer] : {std::tuple{false, Layers::kPlain, false},
                                               {true, Layers::kPlain, true},
                                               {false, Layers::kFused, true},
                                               {true, Layers::kFused, false}}) {
    const llama::Config config{.vocab_size = 37,
                               .hidden_size = 24,
                               .intermediate_size = 41,
                               .num_hidden_layers = tied ? 5 : 6,
                               .num_attention_heads = 4,
                               .num_key_value_heads = 2,
                               .head_dim = 8,
                               .tie_word_embeddings = tied,
                               .mlp_bias = !tied,
                               .initializer_range = 0.2};
    Engine engine(world(), {.max_grad_norm = 1});
    auto sharded = llama::build_sharded(engine, config, 3, tied ? 3 : 0, layers);
    const Watch watch(engine);
    AdamW optimizer(engine.parameters(), {.lr = 0.01, .eps = 1e-3});
    torch::manual_seed(3);
    llama::Llama plain(
        config, engine.device(),
        [](const llama::Block& block, std::int64_t) { return torch::nn::AnyModule(block); },
        Layers::kPlain);
    plain->to(engine.device());
    const auto whole = plain->named_parameters();
    Tensors unique;
    for (const auto& parameter : engine.named_parameters()) unique.push_back(whole[parameter.name]);
    torch::optim::AdamW plain_optimizer(unique, torch::optim::AdamWOptions(0.01).eps(1e-3));

    const auto expect_close = [&](const std::function<Tensor(const Tensor&)>& of) {
      for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
        const auto joined = of(whole[name]).flatten().clone();
        joined.slice(0, begin, end).copy_(of(slice));
        EXPECT_LE(relative_error(joined, of(whole[name]).flatten()), 1e-5) << name;
      }
    };
    for (int step = 0; step < 3; ++step) {
      const auto batch = torch::randint(37, {12, 10}).to(engine.device());
      std::vector<llama::MicroBatch> own;
      for (const auto& rows : batch.chunk(world().size())[world().rank()].split(3))
        own.push_back(
            {rows.slice(1, 0, -1), rows.slice(1, 1), torch::ones({rows.size(0)}, engine.device())});
      if (by_layer) llama::accumulate(engine, sharded, std::exchange(own, {}));
      for (const auto& each : own) llama::accumulate(engine, sharded, {each});
      plain->losses(plain->hidden({batch.slice(1, 0, -1)})[0], batch.slice(1, 1)).mean().backward();
      engine.finish_gradients();
      expect_close([](const Tensor& tensor) { return tensor.grad(); });
      const double norm = torch::nn::utils::clip_grad_norm_(unique, 1);
      EXPECT_NEAR(engine.step(optimizer).grad_norm(), norm, 1e-5 * norm);
      plain_optimizer.step();
      plain_optimizer.zero_grad();
      expect_close([](const Tensor& tensor) { return tensor.detach(); });
      // Adam magnifies rounding errors, and gradients only compare at the same weights.
      copy_weights(engine, *plain);
    }
  }
}

TEST(Llama, RotaryAnglesStayExactInBf16At8192Positions) {
  const llama::Config config{.head_dim = 16, .rope_theta = 5e5};
  Engine engine(world(), {.compute_dtype = torch::kBFloat16});
  llama::Rotary rotary(config, engine.device());
  engine.attach(*rotary);
  const auto exponents = torch::arange(0, 16, 2, torch::kDouble) / -16;
  const auto angles =
      torch::arange(8192, torch::kDouble).outer(torch::pow(5e5, exponents)).repeat({1, 2});
  const auto [cos, sin] = rotary(8192, engine.compute_dtype());
  // Half a bf16 step below 1, and the rounding of an fp32 angle of 8192.
  const double limit = 0x1p-9 + 0x1p-10;
  EXPECT_LE((cos.cpu() - angles.cos()).abs().max().item<double>(), limit);
  EXPECT_LE((sin.cpu() - angles.sin()).abs().max().item<double>(), limit);
}

}  // namespace
}  // namespace tandem::test
