// The decoder with packed rows, adapters and frozen weights, in each family.
#include <torch/utils.h>

#include "small_families.h"
#include "support/errors.h"
#include "support/twins.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using models::Layers;

// Two rows of 12. The documents lie on both sides of the windows and of longrope's threshold.
models::MicroBatch packed_rows(at::Device place) {
  const auto ids =
      torch::arange(48, torch::kLong).square().remainder(37).view({2, 2, 12}).to(place);
  const auto targets = ids[1].clone();
  targets.select(1, 3).fill_(-100);
  return {ids[0],
          targets,
          torch::tensor({1.0, 0.5, 2.0, 0.0, 1.5}, at::dtype(at::kFloat)).to(place),
          {5, 1, 6, 3, 9}};
}

/// Leaves in `model` the gradients of the mean loss, with each document run alone.
double run_each_alone(models::Decoder& model, const models::MicroBatch& batch) {
  const auto tokens = batch.tokens.view({1, -1}).split_with_sizes(batch.documents, 1);
  const auto targets = batch.targets.view({1, -1}).split_with_sizes(batch.documents, 1);
  auto sum = torch::zeros({}, batch.weights.options());
  auto count = sum.clone();
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    sum = sum + (model->losses(model->hidden({tokens[i]})[0], targets[i]).sum() * batch.weights[i]);
    count += (targets[i] >= 0).sum() * batch.weights[i];
  }
  (sum / count).backward();
  return (sum / count).item<double>();
}

// Gives adapters' B, gains and biases values that show their mistakes.
void disturb(const std::string& name, Tensor& values) {
  if (values.dim() == 2 && name.find("lora_B") == std::string::npos) return;
  values.add_(torch::arange(values.numel(), values.options()).sin().view_as(values), 0.1);
}

void expect_gradients_of_each_alone(const models::DecoderConfig& config,
                                    const models::DecoderOptions& options, bool as_one_row) {
  SCOPED_TRACE(models::config_text(config));
  Engine engine(world());
  auto sharded = models::build_decoder(engine, config, options);
  engine.edit(*sharded, disturb);
  torch::manual_seed(options.seed);
  models::Decoder plain(config, engine.device(), Layers::kPlain, options.tuning);
  auto whole = plain->named_parameters();
  std::size_t trained = 0;
  for (auto& each : whole) {
    if (config.tie_word_embeddings && each.key() == "lm_head.weight") continue;
    auto values = each->detach();
    disturb(each.key(), values);
    trained += each->requires_grad() ? 1 : 0;
  }
  auto batch = packed_rows(engine.device());
  const double loss = run_each_alone(plain, batch);
  if (as_one_row) {
    batch.tokens = batch.tokens.view({1, -1});
    batch.targets = batch.targets.view({1, -1});
  }

  // Two micro-batches that go layer by layer. The mean is that of one.
  models::accumulate(engine, sharded, {batch, batch});
  engine.finish_gradients();
  EXPECT_EQ(engine.named_parameters().size(), trained);
  for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
    const auto expected = whole[name].grad().flatten();
    const auto joined = expected.clone();
    joined.slice(0, begin, end).copy_(slice.grad());
    EXPECT_LE(relative_error(joined, expected), 1e-4) << name;
  }
  AdamW optimizer(engine.parameters(), {});
  EXPECT_NEAR(engine.step(optimizer).loss(), loss, 1e-5);
}

TEST(PackedDecoder, GivesTheLossAndGradientsOfEachDocumentAlone) {
  int turn = 0;
  for (const auto& config : small_families()) {
    for (const auto layers : {Layers::kFused, Layers::kPlain})
      expect_gradients_of_each_alone(config, {.recompute = 2, .layers = layers}, ++turn % 4 < 2);
  }
}

TEST(PackedDecoder, RefusesDocumentsThatDoNotFillTheRows) {
  models::Decoder model(small_family("llama"), at::kCPU);
  auto batch = packed_rows(at::kCPU);
  for (const auto& documents : std::vector<std::vector<std::int64_t>>{
           {12}, {5, 8, 11}, {12, 0, 12}, {12, 12, 1}, {12, -1, 13}}) {
    batch.documents = documents;
    EXPECT_TRUE(
        refuses([&] { model->packed_hidden(batch); }, {"[Decoder]", "must fill", "2 rows of 12"}));
  }
  batch.documents = {12, 6, 6};
  EXPECT_TRUE(refuses([&] { models::target_weights(batch); }, {"[5]", "[documents]"}));
}

TEST(TunedDecoder, AdaptersGetThePlainModelsGradientsInEachFamily) {
  for (const auto& config : small_families()) {
    expect_gradients_of_each_alone(
        config, {.seed = 5, .recompute = 2, .tuning = {.lora_rank = 3, .lora_alpha = 5}}, true);
  }
}

TEST(TunedDecoder, TrainsOnlyWhatThePatternsLeave) {
  const models::Tuning cases[] = {
      {.freeze = {"embed_tokens", "layers.0", "k_proj", "q_norm", "layers.2.mlp"}},
      {.lora_rank = 2,
       .lora_targets = {"v_proj", "lm_head"},
       .freeze = {"layers.0", "3.*.lora_A"}}};
  for (const auto& tuning : cases)
    expect_gradients_of_each_alone(small_family("qwen3"), {.recompute = 1, .tuning = tuning}, true);
}

TEST(TunedDecoder, StartsAsItsBaseAndDrawsAdaptersByTheSeed) {
  const auto build = [](std::int64_t seed, const models::Tuning& tuning) {
    torch::manual_seed(seed);
    return models::Decoder(small_family("gemma3_text"), at::kCPU, Layers::kFused, tuning);
  };
  auto base = build(1, {});
  auto tuned = build(1, {.lora_rank = 4});
  const auto tokens = packed_rows(at::kCPU).tokens;
  EXPECT_TRUE(tuned(tokens).equal(base(tokens)));
  const auto* name = "model.layers.1.mlp.up_proj.lora_A.weight";
  const auto drawn = tuned->named_parameters()[name];
  EXPECT_TRUE(drawn.equal(build(1, {.lora_rank = 4})->named_parameters()[name]));
  EXPECT_FALSE(drawn.equal(build(2, {.lora_rank = 4})->named_parameters()[name]));
  EXPECT_FALSE(base->named_parameters()["model.norm.weight"].any().item<bool>());
}

}  // namespace
}  // namespace tandem::test
