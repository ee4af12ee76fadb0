#include "tandem/train/flags.h"

#include <gmock/gmock.h>

#include <random>
#include <sstream>

#include "support/errors.h"
#include "support/folder.h"
#include "tandem/train/learning_rate.h"
#include "train/toml_settings.h"

namespace tandem::test {
namespace {

bool parse_words(train::FlagParser& parser, const std::vector<std::string>& words) {
  std::vector<const char*> argv = {"program"};
  for (const auto& word : words) argv.push_back(word.c_str());
  return parser.parse(static_cast<int>(argv.size()), argv.data());
}

struct ProgramFlags : train::Flags {
  std::string model;
  std::string data;
  std::string val_data;
  std::int64_t seq_len = 128;
  double val_fraction = 0;
};

ProgramFlags flags_of(std::vector<std::string> words) {
  ProgramFlags flags;
  train::FlagParser parser("program");
  parser.path("--model", flags.model, "");
  parser.path("--data", flags.data, "");
  parser.path("--val-data", flags.val_data, "");
  parser.count("--seq-len", flags.seq_len, 1, "");
  parser.number("--val-fraction", flags.val_fraction, 0.0, 0.99, "");
  train::add_lora_flags(parser, flags);
  train::add_freeze_flag(parser, flags);
  train::add_expert_flags(parser, flags);
  train::add_context_flag(parser, flags);
  train::add_flags(parser, flags);
  words.insert(words.begin(), {"--data", "some.txt"});
  parse_words(parser, words);
  return flags;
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

TEST(Flags, TheChoicesOfPrecisionAndPlaceAreSettingsToo) {
  const Folder folder;
  const auto file = folder.write(
      "run.toml", "dtype = 'fp8'\nfp8_min_width = 0\noffload = 'optimizer'\nstate-dtype = 'bf16'");
  const auto flags = flags_of({"--config", file});
  EXPECT_EQ(flags.dtype, "fp8");
  EXPECT_EQ(flags.fp8_min_width, 0);
  EXPECT_EQ(flags.offload, "optimizer");
  EXPECT_EQ(flags.state_dtype, "bf16");
  EXPECT_TRUE(refuses([] { flags_of({"--fp8-min-width", "8"}); }, {"needs --dtype fp8"}));
  EXPECT_EQ(flags_of({"--config", file, "--dtype", "bf16"}).dtype, "bf16");
  EXPECT_TRUE(
      refuses([&] { flags_of({"--config", file, "--dtype", "bf16", "--fp8-min-width", "0"}); },
              {"needs --dtype fp8"}));
  EXPECT_TRUE(refuses([] { flags_of({"--offload", "all"}); }, {"--offload", "optimizer"}));
  EXPECT_TRUE(refuses([] { flags_of({"--state-dtype", "fp16"}); }, {"--state-dtype", "bf16"}));
}

TEST(Flags, ExpertsSplitSequencesAndMuonAreSettingsToo) {
  const Folder folder;
  const auto file = folder.write("run.toml",
                                 "expert_size = 4\naux-loss = 0\ncontext_size = 2\n"
                                 "optimizer = 'muon'\nexport_experts = 'stacked'");
  const auto flags = flags_of({"--config", file});
  EXPECT_EQ(flags.expert_size, 4);
  EXPECT_EQ(flags.aux_loss, 0.0);
  EXPECT_EQ(flags.context_size, 2);
  EXPECT_EQ(flags.optimizer, "muon");
  EXPECT_EQ(flags.export_experts, "stacked");
  EXPECT_EQ(flags_of({}).aux_loss, std::nullopt);
  for (const std::string flag : {"--expert-size", "--context-size", "--optimizer"})
    EXPECT_TRUE(refuses([&] { flags_of({flag, "0"}); }, {flag}));
  EXPECT_TRUE(refuses([] { flags_of({"--aux-loss", "-1"}); }, {"--aux-loss"}));
  EXPECT_TRUE(refuses([] { flags_of({"--export-experts", "stacked"}); }, {"needs --export"}));
}

TEST(Flags, DeterministicKeepsNcclFromSummingInSwitchesUnlessTheUserHasChosen) {
  const Folder folder;
  unsetenv("NCCL_ALGO");
  EXPECT_FALSE(flags_of({"--config", folder.write("a", "deterministic = false")}).deterministic);
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), nullptr);
  EXPECT_TRUE(flags_of({"--config", folder.write("b", "deterministic = true")}).deterministic);
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), "^NVLS,NVLSTree");
  unsetenv("NCCL_ALGO");
  train::Flags defaults{.deterministic = true};
  train::FlagParser parser("own");
  train::add_flags(parser, defaults);
  parse_words(parser, {});
  EXPECT_STREQ(std::getenv("NCCL_ALGO"), "^NVLS,NVLSTree") << "as a program's default";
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

TEST(Flags, ARepeatedFlagIsAListInTheFileWhichTheCommandLineReplaces) {
  using testing::ElementsAre;
  const Folder folder;
  const std::string file =
      folder.write("a.toml", "freeze = ['a', '[0-3]']\nlora_rank = 2\nlora_targets = 'q, k'");
  EXPECT_THAT(flags_of({"--config", file}).freeze, ElementsAre("a", "[0-3]"));
  EXPECT_THAT(flags_of({"--config", file}).lora_targets, ElementsAre("q", "k"));
  EXPECT_THAT(flags_of({"--freeze", "[1,2]", "--config", file, "--freeze=c"}).freeze,
              ElementsAre("[1,2]", "c"));
  EXPECT_THAT(flags_of({"--config", folder.write("b.toml", "freeze = []")}).freeze, ElementsAre());
  EXPECT_TRUE(refuses([&] { flags_of({"--config", folder.write("c.toml", "freeze = [['a']]")}); },
                      {"line 1"}));
  EXPECT_TRUE(refuses([] { flags_of({"--freeze", "a", "stray"}); }, {"stray"}));
  EXPECT_TRUE(refuses([] { flags_of({"--freeze", ""}); }, {"--freeze is empty"}));
  EXPECT_TRUE(refuses([] { flags_of({"--lora-rank", "1", "--lora-targets", "q,"}); }, {"'q,'"}));

  train::Flags flags{.freeze = {"default"}};
  train::FlagParser parser("own");
  train::add_freeze_flag(parser, flags);
  parse_words(parser, {"--freeze", "a", "--freeze", "b"});
  EXPECT_THAT(flags.freeze, ElementsAre("a", "b"));
}

TEST(Flags, ABadFileIsNamedByLine) {
  const Folder folder;
  const auto refused = [&](const char* content, const char* reason) {
    return refuses([&] { flags_of({"--config", folder.write("run.toml", content)}); }, {reason});
  };
  EXPECT_TRUE(refused("steps = 1\nsetps = 2", "line 2: there is no setting 'setps'"));
  EXPECT_TRUE(refused("steps = 1\nsteps = 2", "line 2: 'steps' is set twice"));
  EXPECT_TRUE(refused("[train]\nsteps = 1", "line 1: write name = value"));
  EXPECT_TRUE(refused("seq-len = 1\nseq_len = 2", "line 2: 'seq_len' is set twice"));
  EXPECT_TRUE(refused("zeal = 1\nardour = 2", "line 1: there is no setting 'zeal'"));
  EXPECT_TRUE(refused("config = 'other.toml'", "line 1: there is no setting 'config'"));
  EXPECT_TRUE(refused("steps = 1\n\nout = run", "line 3: write name = value"));
  EXPECT_TRUE(refused("out = \"\\q\"", "line 1: write name = value"));
  EXPECT_TRUE(refused("data = ['a', 'b']", "line 1: write name = value"));
  EXPECT_TRUE(refused("lr = nan", "--lr is 'nan'"));
  EXPECT_TRUE(refused("steps = 1.5", "--steps is '1.5'"));
  EXPECT_TRUE(refuses([&] { flags_of({"--config", "absent.toml"}); }, {"absent.toml"}));
}

TEST(Flags, AFileThatIsTooLargeOrNoUtf8IsRefused) {
  using namespace std::string_literals;
  const Folder folder;
  const auto refused = [&](const std::string& content, const char* reason) {
    return refuses([&] { flags_of({"--config", folder.write("run.toml", content)}); }, {reason});
  };
  EXPECT_TRUE(refused("\xff\xfes\0=\0001\0"s, "not UTF-8"));
  EXPECT_TRUE(refused("out = 'caf\xe9 au lait'", "line 1"));
  EXPECT_TRUE(refused(std::string((1 << 20) + 1, '\n'), "over 1 MiB"));
  EXPECT_TRUE(refused("\nout = '" + std::string(5000, 'a') + "'", "line 2: it is over 4096 bytes"));
  EXPECT_TRUE(refused("a = " + std::string(4000, '['), "line 1: write name = value"));
}

TEST(Flags, ADamagedFileIsReadOrRefusedWithAMessage) {
  const std::string whole = "steps = 1_0 # a\r\nout = \"a\\u00e9\"\nlr = 3e-4\n'no-save' = true\n";
  const std::string letters = "[]{}.,=#\"'\\\n\r -+_:0eT\xc3";
  std::mt19937 random(1);
  int refusals = 0;
  for (int i = 0; i < 400; ++i) {
    auto text = whole;
    for (int j = 0; j <= i % 3; ++j)
      text[random() % text.size()] = letters[random() % letters.size()];
    std::istringstream input(text);
    try {
      detail::read_toml_settings(input, [](const detail::TomlSetting&) {});
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("--config, line ")) << text;
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 100);
}

TEST(Flags, AProgramsDefaultsAreShownAndItsOwnFlagTakesThePlaceOfTandems) {
  train::Flags flags{.global_batch = 256, .lr = 3e-4};
  std::string own_seed;
  train::FlagParser parser("own");
  parser.text("--seed", own_seed, "Any word");
  train::add_flags(parser, flags);
  EXPECT_THAT(parser.help(), testing::ContainsRegex("--global-batch N.{1,3}256"));
  EXPECT_THAT(parser.help(), testing::ContainsRegex("--lr X.{1,3}0.0003"));
  EXPECT_TRUE(parse_words(parser, {"--seed", "7"}));
  EXPECT_EQ(own_seed, "7");
  EXPECT_EQ(flags.seed, 0);
  EXPECT_TRUE(parser.was_given("--seed"));
  EXPECT_FALSE(parser.was_given("--lr"));
  EXPECT_TRUE(refuses([&] { parser.path("--seed", own_seed, ""); }, {"--seed has been added"}));
  EXPECT_TRUE(refuses([&] { parser.path("width", own_seed, ""); }, {"'width'", "two dashes"}));
}

TEST(Flags, AProgramsOwnFlagAlsoWinsIfItComesAfterTandems) {
  train::Flags flags;
  std::string own;
  train::FlagParser parser("own");
  train::add_flags(parser, flags);
  parser.text("--optimizer", own, "Any word");
  train::add_flags(parser, flags);  // as `start` does
  EXPECT_TRUE(parse_words(parser, {"--optimizer", "lion"}));
  EXPECT_EQ(own, "lion");
  EXPECT_EQ(flags.optimizer, "adamw");
  EXPECT_THAT(parser.help(), testing::Not(testing::HasSubstr("muon")));
  EXPECT_TRUE(refuses([&] { parser.text("--optimizer", own, ""); }, {"added already"}));
}

TEST(Flags, ARequiredFlagMayComeFromTheFileAndHelpNeedsNone) {
  const Folder folder;
  const auto parse = [](const std::vector<std::string>& words) {
    std::string data;
    train::FlagParser parser("own");
    parser.path("--data", data, "A text");
    parser.require("--data");
    return parse_words(parser, words);
  };
  EXPECT_TRUE(refuses([&] { parse({}); }, {"--data is missing: A text"}));
  EXPECT_TRUE(parse({"--config", folder.write("run.toml", "data = 'a'")}));
  EXPECT_FALSE(parse({"--help"}));
}

TEST(Flags, StepsTakeThePlaceOfAProgramsEpochs) {
  const auto epochs_after = [](const std::vector<std::string>& words) {
    train::Flags flags{.epochs = 4};
    train::FlagParser parser("own");
    train::add_flags(parser, flags);
    parse_words(parser, words);
    return flags.epochs;
  };
  EXPECT_EQ(epochs_after({}), 4);
  EXPECT_EQ(epochs_after({"--epochs", "2"}), 2);
  EXPECT_EQ(epochs_after({"--steps", "2"}), std::nullopt);
  EXPECT_TRUE(refuses([&] { epochs_after({"--steps", "2", "--epochs", "2"}); }, {"not both"}));
  EXPECT_EQ(flags_of({}).epochs, std::nullopt);
  EXPECT_EQ(flags_of({"--epochs", "3"}).epochs, 3);
  EXPECT_TRUE(refuses([] { flags_of({"--steps", "2", "--epochs", "2"}); }, {"not both"}));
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
                                                       {"--dtype", "fp4"},
                                                       {"--memory-budget", "3 apples"},
                                                       {"--memory-budget", "nan"},
                                                       {"--weight-buffers", "1"},
                                                       {"--keep", "0"},
                                                       {"--ema", "1"},
                                                       {"--lora-rank", "-1"},
                                                       {"--lora-alpha", "0"},
                                                       {"--epochs", "0"},
                                                       {"--decay-steps", "0"},
                                                       {"--progress", "dots"},
                                                       {"--bogus", "1"},
                                                       {"--seed", "99999999999999999999"}};
  for (const auto& [flag, value] : cases) {
    const std::vector words = {flag, value};
    EXPECT_TRUE(refuses([&] { flags_of(words); }, {flag, value}));
  }
}

TEST(Flags, OneThatWouldDoNothingWithoutAnotherIsRefused) {
  EXPECT_TRUE(refuses([] { flags_of({"--no-ema-warmup"}); }, {"needs --ema"}));
  EXPECT_TRUE(refuses([] { flags_of({"--save-every", "5"}); }, {"needs --out"}));
  EXPECT_TRUE(refuses([] { flags_of({"--decay-steps", "5"}); }, {"needs --schedule wsd"}));
  for (const std::string flag : {"--lora-alpha", "--lora-targets", "--export-adapter"})
    EXPECT_TRUE(refuses([&] { flags_of({flag, "1"}); }, {flag + " needs --lora-rank"}));
}

TEST(Flags, SizesTakeDecimalAndBinaryUnits) {
  const std::pair<std::string, std::int64_t> cases[] = {
      {"123", 123}, {"1.5GiB", 3 << 29}, {"2 mb", 2'000'000}, {"4K", 4096}};
  for (const auto& [text, bytes] : cases)
    EXPECT_EQ(flags_of({"--memory-budget", text}).memory_budget, bytes);
}

TEST(LearningRate, WarmsUpAndThenFollowsTheSchedule) {
  const train::LearningRate cosine(
      flags_of({"--lr", "1", "--min-lr", "0.2", "--warmup", "4", "--steps", "14"}));
  EXPECT_DOUBLE_EQ(cosine.at(1), 0.25);
  EXPECT_DOUBLE_EQ(cosine.at(4), 1);
  EXPECT_DOUBLE_EQ(cosine.at(9), 0.6);
  EXPECT_DOUBLE_EQ(cosine.at(14), 0.2);
  EXPECT_DOUBLE_EQ(cosine.at(20), 0.2);
  const train::LearningRate constant(
      flags_of({"--lr", "0.5", "--schedule", "constant", "--warmup", "0"}));
  EXPECT_DOUBLE_EQ(constant.at(1), 0.5);
  EXPECT_DOUBLE_EQ(constant.at(300), 0.5);
  EXPECT_TRUE(refuses([] { train::LearningRate(flags_of({"--lr", "1", "--min-lr", "2"})); },
                      {"--min-lr 2"}));
}

TEST(LearningRate, FallsLinearlyAtOnceOrAfterAStablePhase) {
  const auto rates = [](std::vector<std::string> words) {
    words.insert(words.begin(), {"--lr", "8", "--min-lr", "0", "--warmup", "2", "--steps", "10"});
    const train::LearningRate rate(flags_of(words));
    std::vector<double> all;
    for (int step = 1; step <= 11; ++step) all.push_back(rate.at(step));
    return all;
  };
  using testing::ElementsAre;
  EXPECT_THAT(rates({"--schedule", "linear"}), ElementsAre(4, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0));
  EXPECT_THAT(rates({"--schedule", "wsd"}), ElementsAre(4, 8, 8, 8, 8, 8, 8, 8, 4, 0, 0));
  EXPECT_THAT(rates({"--schedule", "wsd", "--decay-steps", "4"}),
              ElementsAre(4, 8, 8, 8, 8, 8, 6, 4, 2, 0, 0));
  EXPECT_TRUE(refuses([&] { rates({"--schedule", "wsd", "--decay-steps", "9"}); },
                      {"--decay-steps 9", "10 steps"}));
}

TEST(LearningRate, EachScheduleHasWordsOfItsOwn) {
  const auto words = [](const char* schedule) {
    return train::LearningRate(flags_of({"--steps", "100", "--schedule", schedule})).describe();
  };
  const std::string start = "0.001 after a warm-up of 5 steps";
  EXPECT_EQ(words("constant"), start);
  EXPECT_EQ(words("cosine"), start + ", falling to 0.0001 at step 100");
  EXPECT_EQ(words("linear"), start + ", falling linearly from step 5 to 0.0001 at step 100");
  EXPECT_EQ(words("wsd"), start + ", falling linearly from step 80 to 0.0001 at step 100");
}

}  // namespace
}  // namespace tandem::test
