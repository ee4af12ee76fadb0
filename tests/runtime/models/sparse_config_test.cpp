// The descriptions of sparse decoders: their families, presets, sizes and tuning.
#include <gmock/gmock.h>

#include <tuple>

#include "models/tuned_weights.h"
#include "small_families.h"
#include "support/errors.h"
#include "tandem/models/model_source.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

auto routing_of(const models::DecoderConfig& config) {
  return std::tuple(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size,
                    config.norm_topk_prob, config.router_aux_loss_coef);
}

TEST(SparseFamilies, HaveTransformersDefaults) {
  const auto qwen = small_family("qwen3_moe");
  EXPECT_EQ(routing_of(qwen), std::tuple(128, 8, 768, false, 0.001));
  EXPECT_EQ(std::tuple(qwen.qk_norm, qwen.rope_theta, qwen.rms_norm_eps),
            std::tuple(models::QkNorm::kHead, 1e4, 1e-6));
  const auto mixtral = small_family("mixtral", R"("norm_topk_prob": false)");
  EXPECT_EQ(routing_of(mixtral), std::tuple(8, 2, 41, true, 0.001));
  EXPECT_EQ(std::tuple(mixtral.qk_norm, mixtral.rope_theta, mixtral.rms_norm_eps),
            std::tuple(models::QkNorm::kNone, 1e6, 1e-5));
  EXPECT_FALSE(qwen.sliding_window || mixtral.sliding_window);
}

TEST(SparseFamilies, BothSpellingsOfTheCountOfExpertsAgree) {
  for (const auto* family : {"qwen3_moe", "mixtral"}) {
    for (const auto* fields : {R"("num_experts": 11)", R"("num_local_experts": 11)",
                               R"("num_experts": 11, "num_local_experts": 11)"})
      EXPECT_EQ(small_family(family, fields).num_experts, 11) << family << fields;
  }
}

TEST(SparseFamilies, ALayerIsSparseUnlessListedOrSkipped) {
  EXPECT_THAT(small_family("qwen3_moe", R"("num_hidden_layers": 6, "decoder_sparse_step": 2,
                  "mlp_only_layers": [0, 3])")
                  .sparse_layers,
              ElementsAre(false, true, false, false, false, true));
  for (const auto* fields : {R"("num_experts": 0)", R"("decoder_sparse_step": 5)"})
    EXPECT_TRUE(small_family("qwen3_moe", fields) == small_family("qwen3")) << fields;
}

TEST(SparseFamilies, QwensWindowIsThatOfAllLayers) {
  const auto config = small_family(
      "qwen3_moe", R"("use_sliding_window": true, "sliding_window": 5, "max_window_layers": 2)");
  EXPECT_EQ(config.sliding_window, 5);
  EXPECT_TRUE(config.sliding_layers.empty());
  EXPECT_FALSE(small_family("qwen3_moe", R"("sliding_window": 5)").sliding_window);
}

TEST(SparseFamilies, TheCoefficientHoldsWhetherOrNotRouterLogitsAreOutput) {
  EXPECT_EQ(
      small_family("mixtral", R"("router_aux_loss_coef": 0.02, "output_router_logits": false)")
          .router_aux_loss_coef,
      0.02);
}

TEST(SparseFamilies, EachDescriptionReadsBackFromItsText) {
  for (const auto& config :
       {small_family("qwen3_moe", R"("decoder_sparse_step": 2, "norm_topk_prob": true,
            "attention_bias": true, "use_sliding_window": true, "router_aux_loss_coef": 0)"),
        small_family("mixtral", R"("sliding_window": 5, "num_experts_per_tok": 3)"),
        models::find_model("tiny-moe").config, models::find_model("qwen3-30b-a3b").config,
        models::find_model("mixtral-8x7b").config}) {
    const auto text = models::config_text(config);
    auto read = models::parse_config(text);
    read.initializer_range = config.initializer_range;
    EXPECT_TRUE(read == config) << text;
    const bool is_qwen = config.qk_norm == models::QkNorm::kHead;
    EXPECT_THAT(text, testing::HasSubstr(is_qwen ? "Qwen3MoeForCausalLM" : "MixtralForCausalLM"));
  }
  auto mixed = small_family("mixtral");
  mixed.sparse_layers = {true, false, true, true};
  EXPECT_TRUE(refuses([&] { models::config_text(mixed); }, {"no family"}));
}

TEST(SparseFamilies, RefuseByNameWhatWouldChangeTheResult) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"mixtral", R"("router_jitter_noise": 0.01)", "router_jitter_noise"},
      {"mixtral", R"("num_local_experts": 0)", "num_local_experts"},
      {"mixtral", R"("num_experts_per_tok": 9)", "num_experts_per_tok is 9"},
      {"mixtral", R"("router_aux_loss_coef": -1)", "router_aux_loss_coef is -1"},
      {"mixtral", R"("router_aux_loss_coef": null)", "router_aux_loss_coef is null"},
      {"qwen3_moe", R"("num_experts": 8, "num_local_experts": 9)", "num_local_experts is 9"},
      {"qwen3_moe", R"("mlp_only_layers": 1)", "mlp_only_layers"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step"},
      {"qwen3_moe", R"("layer_types": ["sliding_attention"])", "layer_types"},
      {"qwen3_moe", R"("attention_dropout": 0.1)", "attention_dropout"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(
        refuses([&] { small_family(std::get<0>(each), std::get<1>(each)); }, {std::get<2>(each)}))
        << std::get<1>(each);
  }
}

TEST(SparseFamilies, ThePresetsHaveThePublishedSizes) {
  const auto parameters = [](const char* name) {
    const auto c = models::find_model(name).config;
    const auto attention = 2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads);
    const auto experts = c.num_experts * ((3 * c.moe_intermediate_size) + 1);
    const auto head_gains = c.qk_norm == models::QkNorm::kHead ? 2 * c.head_dim : 0;
    return (c.num_hidden_layers * ((c.hidden_size * (attention + experts + 2)) + head_gains)) +
           (c.hidden_size * ((2 * c.vocab_size) + 1));
  };
  EXPECT_EQ(parameters("qwen3-30b-a3b"), 30'532'122'624);
  EXPECT_EQ(parameters("mixtral-8x7b"), 46'702'792'704);
}

TEST(ParallelSizes, ThoseThatDoNotDivideAreRefusedWithThoseThatWould) {
  const auto sparse = small_family("mixtral", R"("num_experts": 20)");  // 6 heads
  const auto is_refused = [&](const models::ParallelSizes& sizes, const char* what,
                              const char* remedy) {
    return refuses([&] { models::check_parallel_sizes(sparse, sizes); }, {what, remedy});
  };
  EXPECT_NO_THROW(
      models::check_parallel_sizes(sparse, {.ranks = 12, .expert_size = 4, .context_size = 6}));
  EXPECT_TRUE(is_refused({.ranks = 12, .expert_size = 3}, "20 experts", "use 1, 2 or 4"));
  EXPECT_TRUE(is_refused({.ranks = 12, .expert_size = 5}, "12 ranks", "use 1, 2 or 4"));
  EXPECT_TRUE(
      is_refused({.ranks = 12, .shard_group = 6, .expert_size = 4}, "shard group", "use 1 or 2"));
  EXPECT_TRUE(is_refused({.ranks = 12, .context_size = 4}, "6 query heads", "use 1, 2, 3 or 6"));
  EXPECT_TRUE(is_refused({.ranks = 4, .context_size = 3}, "4 ranks", "use 1 or 2"));
  EXPECT_TRUE(is_refused({.context_size = 0}, "--context-size is 0", "use 1"));
  EXPECT_TRUE(refuses(
      [] { models::check_parallel_sizes(small_family("llama"), {.ranks = 2, .expert_size = 2}); },
      {"--expert-size is 2", "no experts"}));
}

TEST(SparseTuning, AdaptersGoToTheAttentionAndToDenseLayers) {
  const auto config = small_family("qwen3_moe", R"("mlp_only_layers": [1])");
  const auto tuned = models::select_tuned(config, {.lora_rank = 2});
  EXPECT_EQ(tuned.adapted.size(), (4U * 4) + 3);
  EXPECT_TRUE(tuned.frozen.contains("model.layers.0.mlp.experts.down_proj"));
  EXPECT_TRUE(tuned.frozen.contains("model.layers.0.mlp.gate.weight"));
  EXPECT_THAT(
      models::select_tuned(config, {.lora_rank = 2, .lora_targets = {"mlp.up_proj"}}).adapted,
      ElementsAre("model.layers.1.mlp.up_proj"));
  for (const auto* pattern : {"experts", "down_proj", "up_proj", "gate", "*_proj"}) {
    EXPECT_TRUE(refuses(
        [&] {
          models::select_tuned(config, {.lora_rank = 2, .lora_targets = {"q_proj", pattern}});
        },
        {pattern, "experts and routers take no adapters"}));
  }
}

}  // namespace
}  // namespace tandem::test
