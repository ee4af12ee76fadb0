#include <gmock/gmock.h>

#include <cstdlib>
#include <optional>
#include <tuple>

#include "models/tuned_weights.h"
#include "small_families.h"
#include "support/errors.h"
#include "support/folder.h"
#include "tandem/models/hub_cache.h"
#include "tandem/models/model_source.h"

namespace tandem::test {
namespace {

TEST(Families, EachDescriptionReadsBackFromItsText) {
  for (const auto& config : small_families()) {
    const auto text = models::config_text(config);
    auto read = models::parse_config(text);
    read.initializer_range = config.initializer_range;
    EXPECT_TRUE(read == config) << text;
  }
  EXPECT_THAT(models::config_text(small_family("gemma3_text")),
              testing::HasSubstr("Gemma3ForCausalLM"));
}

// Checkpoints hold these as text.
TEST(Families, TheFirstFamiliesKeepTheirIdentity) {
  const auto identity = [](const models::DecoderConfig& config) {
    std::string text;
    for (const auto& [key, value] : models::ModelSource{.config = config}.identity())
      text += key.substr(std::string("the model's ").size()) + "=" + value + " ";
    return text;
  };
  EXPECT_EQ(identity(models::find_model("llama3-1b").config),
            R"(architectures=["LlamaForCausalLM"] attention_bias=false head_dim=64 )"
            R"(hidden_size=2048 intermediate_size=8192 max_position_embeddings=262144 )"
            R"(mlp_bias=false model_type="llama" num_attention_heads=32 num_hidden_layers=16 )"
            R"(num_key_value_heads=8 pad_token_id=null rms_norm_eps=1e-05 )"
            R"(rope_scaling={"factor":32.0,"high_freq_factor":4.0,"low_freq_factor":1.0,)"
            R"("original_max_position_embeddings":8192,"rope_type":"llama3"} rope_theta=500000.0 )"
            R"(starting weights=random tie_word_embeddings=true vocab_size=128256 )");
  EXPECT_EQ(identity(small_family("mistral")),
            R"(architectures=["MistralForCausalLM"] attention_bias=false head_dim=8 )"
            R"(hidden_size=24 intermediate_size=41 mlp_bias=false model_type="mistral" )"
            R"(num_attention_heads=6 num_hidden_layers=4 num_key_value_heads=2 pad_token_id=null )"
            R"(rms_norm_eps=1e-06 rope_scaling=null rope_theta=10000.0 sliding_window=4096 )"
            R"(starting weights=random tie_word_embeddings=false vocab_size=37 )");
}

TEST(Families, RefuseByNameWhatWouldChangeTheResult) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_scaling": {"rope_type": "yarn"})", "factor is missing"},
      {"llama", R"("rope_parameters": {"rope_type": "proportional"})", "proportional"},
      {"qwen3", R"("rope_scaling": {"mrope_section": [1, 1, 2]})", "mrope_section"},
      {"qwen3", R"("layer_types": ["full_attention"])", "layer_types"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])",
       "linear_attention"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "use_sliding_window"},
      {"qwen3", R"("auto_map": {})", "auto_map"},
      {"qwen2_moe", "", "qwen2_moe"},
      {"gemma3_text", R"("attn_logit_softcapping": 50.0)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("hidden_activation": "gelu")", "hidden_activation"},
      {"gemma3_text", R"("sliding_window": null)", "sliding_window"},
      {"gemma3", R"("quantization_config": {})", "quantization_config"},
      {"gemma3", R"("text_config": {"attention_dropout": 0.1})", "attention_dropout"},
      {"smollm3", R"("no_rope_layers": [1, 0])", "no_rope_layers"},
      {"olmo3", R"("rope_parameters": {"rope_type": "yarn"})", "rope_parameters"},
      {"olmo3", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"granite", R"("logits_scaling": 0)", "logits_scaling"},
      {"phi3", R"("resid_pdrop": 0.1)", "resid_pdrop"},
      {"phi3", R"("partial_rotary_factor": 0.4)", "partial_rotary_factor"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", "rope_type"},
      {"phi3", R"("rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]})",
       "short_factor"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(
        refuses([&] { small_family(std::get<0>(each), std::get<1>(each)); }, {std::get<2>(each)}))
        << std::get<1>(each);
  }
}

TEST(Families, AMultimodalGemmaIsItsTextModelWithThatModelsDefaults) {
  const Folder folder;
  const auto source = models::find_model(folder.write("config.json", R"({"model_type": "gemma3",
      "eos_token_id": [1, 106], "vision_config": {"hidden_size": 1152}, "text_config": {
      "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
      "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}})"));
  const auto& config = source.config;
  EXPECT_EQ(std::tuple(config.vocab_size, config.num_attention_heads, config.num_key_value_heads,
                       config.head_dim, config.rope_theta, config.tie_word_embeddings),
            std::tuple(262208, 8, 4, 256, 1e6, true));
  EXPECT_TRUE(config.sliding_rope == models::Rope{.theta = 1e4});
  EXPECT_TRUE(config.sliding_layers[4] && !config.sliding_layers[5]);
  const auto& exported = source.files.at("config.json");
  EXPECT_TRUE(models::parse_config(exported) == config);
  EXPECT_THAT(exported, testing::AllOf(testing::HasSubstr("gemma3_text"), testing::HasSubstr("106"),
                                       testing::Not(testing::HasSubstr("vision"))));
  EXPECT_EQ(source.name_in_transformers("model.layers.0.mlp"), "model.language_model.layers.0.mlp");
  EXPECT_EQ(source.name_in_transformers("lm_head"), "lm_head");
}

TEST(Families, Phi3sExportNamesNoCodeThatItLacks) {
  const Folder folder;
  const auto path = folder.write("config.json", small_config("phi3", R"("auto_map": {"a": "b"})"));
  EXPECT_THAT(models::find_model(path).files.at("config.json"),
              testing::Not(testing::HasSubstr("auto_map")));
}

/// Sets a variable, or with null removes it, while it lives.
class CacheVariable {
 public:
  CacheVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) before_ = old;
    set(value);
  }
  ~CacheVariable() { set(before_ ? before_->c_str() : nullptr); }
  CacheVariable(const CacheVariable&) = delete;
  CacheVariable& operator=(const CacheVariable&) = delete;

  void set(const char* value) const {
    if (value != nullptr) {
      setenv(name_, value, 1);
    } else {
      unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

TEST(HubCache, FindsANameWhereHuggingFacesClientPutsIt) {
  const Folder folder;
  const std::string repository = ".cache/huggingface/hub/models--some--model-1.5/";
  folder.write(repository + "refs/main", "abc\n");
  const auto snapshot =
      folder.write(repository + "snapshots/abc/config.json", small_config("qwen3")).parent_path();
  const auto hub = snapshot.parent_path().parent_path().parent_path();
  const CacheVariable direct("HF_HUB_CACHE", nullptr);
  const CacheVariable older("HUGGINGFACE_HUB_CACHE", nullptr);
  const CacheVariable own_home("HF_HOME", nullptr);
  const CacheVariable caches("XDG_CACHE_HOME", nullptr);
  const CacheVariable home("HOME", nullptr);
  // Each variable overrides those before it.
  for (const auto& [variable, value] :
       {std::pair{&home, hub.parent_path().parent_path().parent_path()},
        {&caches, hub.parent_path().parent_path()},
        {&own_home, hub.parent_path()},
        {&direct, hub}}) {
    variable->set(value.c_str());
    EXPECT_EQ(models::find_in_hub_cache("some/model-1.5"), snapshot);
    variable->set((hub / "elsewhere").c_str());
    EXPECT_EQ(models::find_in_hub_cache("some/model-1.5"), std::nullopt);
  }
  direct.set(hub.c_str());
  EXPECT_EQ(models::find_in_hub_cache("some/model-1.5@abc"), snapshot);
  EXPECT_EQ(models::find_in_hub_cache("some/model-1.5@.."), std::nullopt);
  EXPECT_TRUE(refuses([] { models::find_model("some/other"); }, {"launch/download some/other"}));
  EXPECT_TRUE(refuses([] { models::find_model("some/model-1.5"); },
                      {"no model.safetensors", "launch/download"}));
  folder.write(repository + "snapshots/abc/model.safetensors", std::string(100, 'w'));
  const auto source = models::find_model("some/model-1.5");
  EXPECT_EQ(source.weights, snapshot);
  EXPECT_EQ(source.identity(), models::find_model(snapshot).identity());
}

TEST(Tuning, SelectsLayersAndWeightsByPattern) {
  const auto phi = small_family("phi3");
  const auto all = models::select_tuned(phi, {.lora_rank = 2});
  EXPECT_EQ(all.adapted.size(), 4U * 4);
  EXPECT_TRUE(all.adapted.contains("model.layers.3.self_attn.qkv_proj"));
  EXPECT_EQ(all.frozen.size(), (4U * 6) + 3);
  EXPECT_THAT(
      models::select_tuned(
          phi, {.lora_rank = 2, .lora_targets = {"o_proj", "lm_head"}, .freeze = {"layers.[0-2]"}})
          .adapted,
      testing::ElementsAre("lm_head", "model.layers.3.self_attn.o_proj"));
  EXPECT_THAT(models::select_tuned(small_family("smollm3"), {.freeze = {"lm_head"}}).frozen,
              testing::ElementsAre("model.embed_tokens.weight"));
}

TEST(Tuning, RefusesWhatSelectsNothingOrLeavesNothing) {
  const auto is_refused = [](const models::Tuning& tuning, const char* words) {
    return refuses([&] { models::select_tuned(small_family("smollm3"), tuning); }, {words});
  };
  EXPECT_TRUE(is_refused({.freeze = {"mlp", "layers.4"}}, "layers.4"));
  EXPECT_TRUE(is_refused({.lora_rank = 2, .lora_targets = {"q_proj", "qkv_proj"}}, "qkv_proj"));
  EXPECT_TRUE(is_refused({.lora_rank = 2, .lora_targets = {"lm_head"}}, "embed_tokens"));
  EXPECT_TRUE(is_refused({.freeze = {"*"}}, "nothing to train"));
  EXPECT_TRUE(is_refused({.lora_rank = 2, .freeze = {"layers"}}, "nothing to train"));
  EXPECT_TRUE(is_refused({.lora_targets = {"q_proj"}}, "needs --lora-rank"));
  EXPECT_TRUE(is_refused({.lora_rank = -1}, "--lora-rank is -1"));
  EXPECT_TRUE(is_refused({.lora_rank = 2, .lora_alpha = 0}, "--lora-alpha is 0"));
}

}  // namespace
}  // namespace tandem::test
