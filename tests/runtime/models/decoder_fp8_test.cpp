// The decoder in an engine with the option fp8.
#include <array>
#include <map>

#include "cost/workload.h"
#include "decoder_steps.h"
#include "engine/fp8_weight.h"
#include "runtime/nn/fp8.h"
#include "small_families.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "trace/engine_job.h"

namespace tandem::test {
namespace {

constexpr EngineOptions kSmallFp8{.compute_dtype = at::kBFloat16, .fp8 = true, .fp8_min_width = 0};

using Fp8Decoder = Fp8Test;

// Queries are 48 wide and keys 16, and the head would fit too.
models::DecoderConfig with_widths_for_fp8(models::DecoderConfig config) {
  config.vocab_size = 48;
  config.hidden_size = 32;
  config.intermediate_size = 64;
  config.initializer_range = 0.05;
  return config;
}

/// Also checks that the planner counts the same.
std::array<std::int64_t, 3> fp8_counts(const Engine& engine, const models::Decoder& model) {
  const auto costs =
      models::decoder_costs(model->config(), 9, models::Layers::kFused, model->tuning());
  const auto planned =
      costs.model->workload(detail::engine_job(engine.options(), world().size()), false).fp8_layers;
  const auto [in_fp8, too_small, misshapen] = engine.fp8_layers();
  const std::array counts{in_fp8, too_small, misshapen};
  EXPECT_THAT(counts, testing::ElementsAre(planned.in_fp8, planned.too_small, planned.misshapen));
  return counts;
}

Tensor whole_gradient(Engine& engine, models::Decoder& model) {
  models::accumulate(engine, model, counting_batches(engine.device(), 0));
  engine.finish_gradients();
  Tensors parts;
  for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
    parts.push_back(torch::zeros(shape, engine.device()).view(-1));
    parts.back().slice(0, begin, end).copy_(slice.grad());
  }
  auto whole = torch::cat(parts);
  all_reduce(world(), whole);
  return whole;
}

void expect_close_to_bf16(const models::DecoderConfig& config,
                          const models::DecoderOptions& options, bool by_layer) {
  Engine bf16(world(), {.compute_dtype = at::kBFloat16});
  auto bf16_model = models::build_decoder(bf16, config, options);
  AdamW bf16_optimizer(bf16.parameters(), {.lr = 3e-3});
  Engine engine(world(), kSmallFp8);
  auto model = models::build_decoder(engine, config, options);
  AdamW optimizer(engine.parameters(), {.lr = 3e-3});
  const Watch watch(engine);
  EXPECT_THAT(
      fp8_counts(engine, model),
      testing::ElementsAre((config.fused_projections ? 4 : 7) * config.num_hidden_layers, 0, 0));
  EXPECT_FALSE(detail::is_held_in_fp8(model->named_parameters()["lm_head.weight"]));

  std::vector<double> losses;
  for (int step = 0; step < 4; ++step) {
    const auto expected = train_on_counting(bf16, bf16_model, bf16_optimizer, 0, by_layer);
    const auto actual = train_on_counting(engine, model, optimizer, 0, by_layer);
    EXPECT_NEAR(actual.loss(), expected.loss(), 0.02 * expected.loss()) << step;
    losses.push_back(actual.loss());
  }
  EXPECT_LT(losses.back(), 0.99 * losses.front());

  // The two runs have drifted apart, and gradients only compare at the same weights.
  Engine wide(world());
  auto wide_model = models::build_decoder(wide, config, options);
  std::map<std::string, Tensor> weights;
  engine.edit(*model, [&](const std::string& name, Tensor& x) { weights[name] = x.clone(); });
  const auto take = [&](const std::string& name, Tensor& x) { x.copy_(weights.at(name)); };
  bf16.edit(*bf16_model, take);
  wide.edit(*wide_model, take);
  const auto in_fp32 = whole_gradient(wide, wide_model);
  const double ratio = relative_error(whole_gradient(engine, model), in_fp32) /
                       relative_error(whole_gradient(bf16, bf16_model), in_fp32);
  // E4M3 has 4 bits fewer than bf16, so its roundings are 16 times as large; allow twice that.
  EXPECT_GT(ratio, 2);
  EXPECT_LT(ratio, 32);
}

TEST_F(Fp8Decoder, EachFamilyTrainsCloseToBf16) {
  auto families = small_families();
  if (uses_doubles()) families.resize(1);  // emulated kernels are slow
  families.push_back(small_family("qwen2"));
  int turn = 0;
  for (const auto& config : families) {
    SCOPED_TRACE(models::config_text(config));
    const auto units = config.tie_word_embeddings ? models::EmbeddingUnits::kNever
                                                  : models::EmbeddingUnits::kAlways;
    expect_close_to_bf16(with_widths_for_fp8(config), {.recompute = 2, .embedding_units = units},
                         ++turn % 2 == 0);
  }
}

TEST_F(Fp8Decoder, TakesAdaptersAndAFrozenMatrixAmongJoinedOnes) {
  const auto config = with_widths_for_fp8(small_family("llama"));
  expect_close_to_bf16(config, {.tuning = {.lora_rank = 4}}, false);
  expect_close_to_bf16(config, {.tuning = {.freeze = {"k_proj", "layers.1"}}}, true);
}

TEST_F(Fp8Decoder, JudgesMatricesAsTheyAreJoined) {
  const auto counts_with = [](std::int64_t inner_width, std::int64_t min_width) {
    auto config = with_widths_for_fp8(small_family("llama"));
    config.intermediate_size = inner_width;
    auto options = kSmallFp8;
    options.fp8_min_width = min_width;
    Engine engine(world(), options);
    return fp8_counts(engine, models::build_decoder(engine, config));
  };
  // The harmonic means are 45 for query, key and value, 38 for their output, 51 for gate and up,
  // and 42 for theirs. No single matrix has 45.
  EXPECT_THAT(counts_with(64, 45), testing::ElementsAre(4 * 5, 4 * 2, 0));
  EXPECT_THAT(counts_with(41, 0), testing::ElementsAre(4 * 4, 0, 4 * 3));
}

TEST_F(Fp8Decoder, RefusesPlainLayers) {
  Engine engine(world(), kSmallFp8);
  const auto build = [&] {
    models::build_decoder(engine, small_family("llama"), {.layers = models::Layers::kPlain});
  };
  EXPECT_TRUE(refuses(build, {"fp8", "plain layers", "use the fused layers"}));
}

TEST_F(Fp8Decoder, ASparseBlockHasOnlyItsAttentionInFp8) {
  Engine engine(world(), kSmallFp8);
  auto model = models::build_decoder(
      engine, with_widths_for_fp8(small_family(
                  "qwen3_moe",
                  R"("num_experts": 16, "moe_intermediate_size": 16, "mlp_only_layers": [2])")));
  EXPECT_THAT(fp8_counts(engine, model), testing::ElementsAre((4 * 4) + 3, 0, 0));
  EXPECT_TRUE(whole_gradient(engine, model).isfinite().all().item<bool>());
}

}  // namespace
}  // namespace tandem::test
