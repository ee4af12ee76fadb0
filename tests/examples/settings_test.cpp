#include <gmock/gmock.h>

#include <cmath>

#include "config.h"
#include "flags.h"
#include "model_source.h"
#include "support/errors.h"
#include "support/folder.h"
#include "training/learning_rate.h"

namespace tandem::test {
namespace {

llama::Flags flags_of(std::vector<std::string> words) {
  words.insert(words.begin(), {"tandem-lm", "--data", "some.txt"});
  std::vector<const char*> argv;
  argv.reserve(words.size());
  for (const auto& word : words) argv.push_back(word.c_str());
  return llama::parse_flags(static_cast<int>(argv.size()), argv.data()).value_or(llama::Flags{});
}

llama::Config config_with(const std::string& fields) {
  return llama::parse_config(R"({"vocab_size": 10, "hidden_size": 16, "intermediate_size": 8,
      "num_hidden_layers": 1, "num_attention_heads": 4)" +
                             fields + "}");
}

TEST(Flags, AFileSetsWhatFlagsDoNotHoweverItWasSaved) {
  const Folder folder;
  const auto file = folder.write(
      "run.toml",
      "\xef\xbb\xbf# a run\r\nseq_len = 1_024  # tokens\r\n\r\nlr = 3e-4\r\nsteps=7\r\n"
      "no-shuffle = true\r\nout = \"a #1 \\u00e9\"\r\nval-data = 'c:\\x'\r\nrecompute = \"all\"");
  const auto flags = flags_of({"--steps", "010", "--config", file});
  EXPECT_EQ(flags.seq_len, 1024);
  EXPECT_EQ(flags.lr, 3e-4);
  EXPECT_EQ(flags.steps, 10);
  EXPECT_TRUE(flags.no_shuffle);
  EXPECT_EQ(flags.out, "a #1 é");
  EXPECT_EQ(flags.val_data, "c:\\x");
  EXPECT_GT(flags.recompute, 1000);
  EXPECT_FALSE(flags_of({"--config", folder.write("b.toml", "no_shuffle = false")}).no_shuffle);
}

TEST(Flags, DeterministicKeepsNcclFromSummingInSwitchesUnlessTheUserHasChosen) {
  const Folder folder;
  unsetenv("NCCL_ALGO");
  EXPECT_FALSE(flags_of({"--config", folder.write("a", "deterministic = false")}).deterministic);
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), nullptr);
  EXPECT_TRUE(flags_of({"--config", folder.write("b", "deterministic = true")}).deterministic);
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), "^NVLS,NVLSTree");
  setenv("NCCL_ALGO", "Ring", 1);
  EXPECT_TRUE(flags_of({"--deterministic"}).deterministic);
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), "Ring");
  unsetenv("NCCL_ALGO");
}

TEST(Flags, ASecondPathIsRefusedThoughAFlagOverridesAFileAndANumberAnother) {
  const Folder folder;
  const std::string file = folder.write("a.toml", "data = 'other.txt'\nout = 'a'");
  const auto flags =
      flags_of({"--config", file, "--out", "b", "--out", "b", "--steps=1", "--steps=2"});
  EXPECT_EQ(flags.data, "some.txt");
  EXPECT_EQ(flags.out, "b");
  EXPECT_EQ(flags.steps, 2);
  const std::string second = folder.write("b.toml", "");
  for (const std::string flag :
       {"--data", "--val-data", "--model", "--out", "--export", "--trace", "--config"}) {
    EXPECT_TRUE(refuses([&] { flags_of({flag, file, flag, second}); }, {flag + " is given twice"}));
  }
}

TEST(Flags, ABadFileIsNamedByLine) {
  const Folder folder;
  const auto refused = [&](const char* content, const char* reason) {
    return refuses([&] { flags_of({"--config", folder.write("run.toml", content)}); }, {reason});
  };
  EXPECT_TRUE(refused("steps = 1\nsetps = 2", "line 2: there is no setting 'setps'"));
  EXPECT_TRUE(refused("steps = 1\nsteps = 2", "line 2: 'steps' is set twice"));
  EXPECT_TRUE(refused("[train]\nsteps = 1", "line 1: write name = value"));
  EXPECT_TRUE(refused("steps = 1.5", "--steps is '1.5'"));
  EXPECT_TRUE(refuses([&] { flags_of({"--config", "absent.toml"}); }, {"absent.toml"}));
}

TEST(Flags, ABadValueIsNamedWithItsFlag) {
  const std::pair<std::string, std::string> cases[] = {{"--lr", "nan"},
                                                       {"--lr", "-1"},
                                                       {"--steps", "0"},
                                                       {"--seq-len", "1e3"},
                                                       {"--val-fraction", "1"},
                                                       {"--device", "tpu"},
                                                       {"--recompute", "x"},
                                                       {"--schedule", "step"},
                                                       {"--timeout", "0"},
                                                       {"--dtype", "fp8"},
                                                       {"--memory-budget", "3 apples"},
                                                       {"--memory-budget", "nan"},
                                                       {"--weight-buffers", "1"},
                                                       {"--keep", "0"},
                                                       {"--bogus", "1"},
                                                       {"--seed", "99999999999999999999"}};
  for (const auto& [flag, value] : cases) {
    const std::vector words = {flag, value};
    EXPECT_TRUE(refuses([&] { flags_of(words); }, {flag, value}));
  }
}

TEST(Flags, SizesTakeDecimalAndBinaryUnits) {
  const std::pair<std::string, std::int64_t> cases[] = {
      {"123", 123}, {"1.5GiB", 3 << 29}, {"2 mb", 2'000'000}, {"4K", 4096}};
  for (const auto& [text, bytes] : cases)
    EXPECT_EQ(flags_of({"--memory-budget", text}).memory_budget, bytes);
}

TEST(LearningRate, WarmsUpAndThenFollowsTheSchedule) {
  const training::LearningRate cosine(
      flags_of({"--lr", "1", "--min-lr", "0.2", "--warmup", "4", "--steps", "14"}), 0.1);
  EXPECT_DOUBLE_EQ(cosine.at(1), 0.25);
  EXPECT_DOUBLE_EQ(cosine.at(4), 1);
  EXPECT_DOUBLE_EQ(cosine.at(9), 0.6);
  EXPECT_DOUBLE_EQ(cosine.at(14), 0.2);
  const training::LearningRate constant(
      flags_of({"--lr", "0.5", "--schedule", "constant", "--warmup", "0"}), 0.1);
  EXPECT_DOUBLE_EQ(constant.at(1), 0.5);
  EXPECT_DOUBLE_EQ(constant.at(300), 0.5);
  EXPECT_TRUE(refuses([] { training::LearningRate(flags_of({"--lr", "1", "--min-lr", "2"}), 0.1); },
                      {"--min-lr 2"}));
}

TEST(Config, BothSpellingsOfTheRopeSettingsAgree) {
  const std::string scaling =
      R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 64)";
  const auto before = llama::rotary_frequencies(
      config_with(R"(, "rope_theta": 1e6, "rope_scaling": {)" + scaling + "}"));
  const auto now = llama::rotary_frequencies(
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
  EXPECT_TRUE(refuses([] { config_with(R"(, "rope_scaling": {"type": "yarn"})"); }, {"yarn"}));
  EXPECT_TRUE(refuses([] { llama::find_model("llama-9"); }, {"llama-9", "llama3-8b"}));
}

TEST(Config, FilesLoseTheirByteOrderMarksAndUtf16IsNamed) {
  using namespace std::string_literals;
  const Folder folder;
  const auto text = llama::config_text(config_with(""));
  const auto path = folder.write("my model é/config.json", "\xef\xbb\xbf" + text + "\r\n");
  folder.write("my model é/generation_config.json", "\xef\xbb\xbf{}");
  folder.write("my model é/tokenizer.model", "\n\0"s);
  const auto files = llama::find_model(path).files;
  EXPECT_EQ(files.at("config.json"), text + "\r\n");
  EXPECT_EQ(files.at("generation_config.json"), "{}");
  EXPECT_EQ(files.at("tokenizer.model"), "\n\0"s);
  EXPECT_TRUE(refuses([&] { llama::find_model(folder.write("wide.json", "\xff\xfe{\0}\0"s)); },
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

TEST(Config, ThePresetsHaveLlama3sPublishedSizes) {
  const auto parameters = [](const char* name) {
    const auto c = llama::find_model(name).config;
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
