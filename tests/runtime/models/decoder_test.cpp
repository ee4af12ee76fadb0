#include <torch/nn/init.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include "models/rotary.h"
#include "support/errors.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "tandem/nn.h"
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

TEST(Decoder, EveryGradientAndWeightMatchesOnePlainProcess) {
  using models::Layers;
  for (const auto& [tied, layers, by_layer] : {std::tuple{false, Layers::kPlain, false},
                                               {true, Layers::kPlain, true},
                                               {false, Layers::kFused, true},
                                               {true, Layers::kFused, false}}) {
    const models::DecoderConfig config{.vocab_size = 37,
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
    auto sharded = models::build_decoder(engine, config,
                                         {.seed = 3, .recompute = tied ? 3 : 0, .layers = layers});
    const Watch watch(engine);
    AdamW optimizer(engine.parameters(), {.lr = 0.01, .eps = 1e-3});
    torch::manual_seed(3);
    models::Decoder plain(config, engine.device(), Layers::kPlain);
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
      std::vector<models::MicroBatch> own;
      for (const auto& rows : batch.chunk(world().size())[world().rank()].split(3))
        own.push_back(
            {rows.slice(1, 0, -1), rows.slice(1, 1), torch::ones({rows.size(0)}, engine.device())});
      if (by_layer) models::accumulate(engine, sharded, std::exchange(own, {}));
      for (const auto& each : own) models::accumulate(engine, sharded, {each});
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

TEST(Decoder, RotaryAnglesStayExactInBf16At8192Positions) {
  const models::RotaryTables tables({.theta = 5e5}, 16, device(world()));
  const auto exponents = torch::arange(0, 16, 2, torch::kDouble) / -16;
  const auto angles =
      torch::arange(8192, torch::kDouble).outer(torch::pow(5e5, exponents)).repeat({1, 2});
  const auto [cos, sin, documents, split] =
      tables.positions(torch::empty({1, 8192}, device(world())), {}, torch::kBFloat16);
  // Half a bf16 step below 1, and the rounding of an fp32 angle of 8192.
  const double limit = 0x1p-9 + 0x1p-10;
  EXPECT_LE((cos.cpu() - angles.cos()).abs().max().item<double>(), limit);
  EXPECT_LE((sin.cpu() - angles.sin()).abs().max().item<double>(), limit);
}

TEST(Decoder, HasHuggingFacesNamesInTheOrderOfItsRandomDraws) {
  models::DecoderConfig config{11, 8, 12, 1, 2, 1, 4};
  config.qkv_bias = true;
  torch::manual_seed(1);
  const auto parameters = models::Decoder(config, at::kCPU)->named_parameters();
  const auto in_block = [](const char* name) { return std::string("model.layers.0.") + name; };
  EXPECT_THAT(
      parameters.keys(),
      testing::ElementsAre("model.embed_tokens.weight", in_block("self_attn.q_proj.weight"),
                           in_block("self_attn.q_proj.bias"), in_block("self_attn.k_proj.weight"),
                           in_block("self_attn.k_proj.bias"), in_block("self_attn.v_proj.weight"),
                           in_block("self_attn.v_proj.bias"), in_block("self_attn.o_proj.weight"),
                           in_block("mlp.gate_proj.weight"), in_block("mlp.up_proj.weight"),
                           in_block("mlp.down_proj.weight"), in_block("input_layernorm.weight"),
                           in_block("post_attention_layernorm.weight"), "model.norm.weight",
                           "lm_head.weight"));
  torch::manual_seed(1);
  for (const auto& each : parameters) {
    if (each->dim() < 2) continue;
    EXPECT_TRUE(each->equal(torch::nn::init::normal_(torch::empty(each->sizes()), 0, 0.02)))
        << each.key();
  }
}

TEST(Decoder, RefusesSizesAndBatchesThatMakeNoSense) {
  const auto build = [](const models::DecoderConfig& config) {
    return models::Decoder(config, at::kCPU);
  };
  EXPECT_TRUE(refuses([&] { build({}); }, {"vocab_size is 0"}));
  EXPECT_TRUE(
      refuses([&] { build({11, 8, 12, 1, 3, 2, 4}); }, {"not a multiple of num_key_value_heads"}));
  EXPECT_TRUE(refuses([&] { build({11, 8, 12, 1, 2, 1, 4, 1e-5, 0}); }, {"rope_theta is 0"}));
  auto model = build({11, 8, 12, 1, 2, 1, 4});
  const auto tokens = torch::zeros({2, 3}, torch::kLong);
  nn::DeferredLoss loss;
  EXPECT_TRUE(refuses([&] { model(tokens[0]); }, {"[3]", "[batch, length]"}));
  EXPECT_TRUE(refuses([&] { model->add_losses(loss, {}); }, {"no micro-batches"}));
  EXPECT_TRUE(refuses([&] { model->add_losses(loss, {{tokens, tokens}}); }, {"undefined"}));
  EXPECT_TRUE(refuses([&] { model->add_losses(loss, {{tokens, tokens, torch::ones({3})}}); },
                      {"[2, 3] and [3]"}));
}

}  // namespace
}  // namespace tandem::test
