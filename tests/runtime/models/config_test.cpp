#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/folder.h"
#include "tandem/models/model_source.h"

namespace tandem::test {
namespace {

models::DecoderConfig config_with(const std::string& fields) {
  return models::parse_config(R"({"vocab_size": 10, "hidden_size": 16, "intermediate_size": 8,
      "num_hidden_layers": 1, "num_attention_heads": 4)" +
                              fields + "}");
}

TEST(Config, BothSpellingsOfTheRopeSettingsAgree) {
  const std::string scaling =
      R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 64)";
  const auto before = models::rotary_frequencies(
      config_with(R"(, "rope_theta": 1e6, "rope_scaling": {)" + scaling + "}"));
  const auto now = models::rotary_frequencies(
      config_with(R"(, "rope_parameters": {"rope_theta": 1e6, )" + scaling + "}"));
  EXPECT_THAT(before, testing::ElementsAre(1.0F, testing::FloatEq(1e-3F / 8)));
  EXPECT_EQ(now, before);
}

TEST(Config, RefusesByNameWhatWouldChangeTheResult) {
  const std::pair<std::string, std::string> cases[] = {
      {"model_type", "\"gemma\""},  {"hidden_act", "\"gelu\""}, {"attention_dropout", "0.1"},
      {"num_key_value_heads", "3"}, {"head_dim", "3"},          {"rms_norm_eps", "\"small\""},
      {"pad_token_id", "10"},       {"vocab_size", "1e30"},     {"quantization_config", "{}"}};
  for (const auto& [field, value] : cases) {
    const auto text = detail::concat(", \"", field, "\": ", value);
    EXPECT_TRUE(refuses([&] { config_with(text); }, {field}));
  }
  EXPECT_TRUE(
      refuses([] { config_with(R"(, "rope_scaling": {"type": "dynamic"})"); }, {"dynamic"}));
  EXPECT_TRUE(refuses([] { models::find_model("llama-9"); }, {"llama-9", "llama3-8b"}));
}

TEST(Config, FilesLoseTheirByteOrderMarksAndUtf16IsNamed) {
  using namespace std::string_literals;
  const Folder folder;
  const auto text = models::config_text(config_with(""));
  const auto path = folder.write("my model é/config.json", "\xef\xbb\xbf" + text + "\r\n");
  folder.write("my model é/generation_config.json", "\xef\xbb\xbf{}");
  folder.write("my model é/tokenizer.model", "\n\0"s);
  const auto files = models::find_model(path).files;
  EXPECT_EQ(files.at("config.json"), text + "\r\n");
  EXPECT_EQ(files.at("generation_config.json"), "{}");
  EXPECT_EQ(files.at("tokenizer.model"), "\n\0"s);
  EXPECT_TRUE(refuses([&] { models::find_model(folder.write("wide.json", "\xff\xfe{\0}\0"s)); },
                      {"wide.json", "not UTF-8"}));
}

TEST(Config, EachFamilyHasItsOwnDefaults) {
  const std::string mistral =
      R"(, "num_key_value_heads": null, "attention_bias": true, "model_type": "mistral")";
  EXPECT_EQ(config_with(mistral).sliding_window, 4096);
  EXPECT_FALSE(config_with(mistral).attention_bias);
  EXPECT_EQ(config_with(mistral + R"(, "sliding_window": null)").sliding_window, std::nullopt);
  const std::string qwen =
      R"(, "num_key_value_heads": 2, "sliding_window": 8, "model_type": "qwen2")";
  EXPECT_TRUE(config_with(qwen).qkv_bias);
  EXPECT_EQ(config_with(qwen).sliding_window, std::nullopt);
  EXPECT_TRUE(refuses([&] { config_with(qwen + R"(, "use_sliding_window": true)"); },
                      {"use_sliding_window"}));
  EXPECT_TRUE(refuses([&] { config_with(qwen + R"(, "layer_types": ["sliding_attention"])"); },
                      {"layer_types"}));
}

TEST(Config, ADescriptionThatNoFamilyHasGetsNoText) {
  auto config = config_with("");
  config.qkv_bias = true;
  config.sliding_window = 8;
  EXPECT_TRUE(refuses([&] { models::config_text(config); }, {"no family", "sliding_window"}));
  config.sliding_window.reset();
  config.mlp_bias = true;
  EXPECT_TRUE(refuses([&] { models::config_text(config); }, {"no family", "qkv_bias"}));
}

TEST(Config, ThePresetsHaveLlama3sPublishedSizes) {
  const auto parameters = [](const char* name) {
    const auto c = models::find_model(name).config;
    const auto attention = 2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads);
    return c.hidden_size * (c.num_hidden_layers * (attention + 3 * c.intermediate_size + 2) +
                            c.vocab_size * (c.tie_word_embeddings ? 1 : 2) + 1);
  };
  EXPECT_EQ(parameters("llama3-1b"), 1'235'814'400);
  EXPECT_EQ(parameters("llama3-8b"), 8'030'261'248);
  EXPECT_EQ(parameters("llama3-70b"), 70'553'706'496);
}

}  // namespace
}  // namespace tandem::test
