#include <gmock/gmock.h>

#include <filesystem>
#include <string>
#include <vector>

#include "data/chat/chat_files.h"
#include "data/tar/tar_shards.h"
#include "data/tokens/token_windows.h"
#include "runtime/data/shard_bytes.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using testing::ElementsAre;

std::string content_for(const std::string& name) {
  if (name.ends_with(".tar")) return numbered_shard(0, 1);
  if (name.ends_with(".bin") || name.ends_with(".npy")) return numpy_file({1, 2});
  if (!name.ends_with(".safetensors")) return "text";
  return safetensors(R"({"tokens":{"dtype":"U16","shape":[2],"data_offsets":[0,4]}})", "abcd");
}

/// The files that a data set takes from a folder that has `names`.
Names taken(const Names& names, const std::string& pattern = "", TokenOptions options = {}) {
  const Folder folder;
  for (const auto& name : names) folder.write(name, content_for(name));
  const auto path = folder.path() / pattern;
  options.seq_len = 1;
  std::vector<DataFile> files;
  if (names[0].ends_with(".tar")) {
    files = detail::TarShards(path, 0, options.storage, options.held_out).data_files();
  } else if (detail::has_chat_files(path)) {
    for (const auto& each : detail::find_chat_files(path, options).paths) files.push_back({each});
  } else {
    files = detail::TokenWindows::open(path, options)->data_files();
  }
  Names found;
  for (const auto& file : files) found.push_back(fs::relative(file.path, folder.path()));
  return found;
}

class EachKind : public testing::TestWithParam<std::string> {};

TEST_P(EachKind, TrainsOnHeldOutFilesOnlyIfTheyAreNamed) {
  const auto dev = "dev" + GetParam();
  const Names names = {dev, "test" + GetParam(), "README.md"};
  EXPECT_TRUE(refuses([&] { taken(names); }, {"only validation or test files", "dev"}));
  EXPECT_TRUE(refuses([&] { taken({names[1]}); }, {"only validation or test files"}));
  EXPECT_THAT(taken(names, dev), ElementsAre(dev));
  EXPECT_THAT(taken(names, "", {.held_out = HeldOut::kIfNoOthers}), ElementsAre(dev));
  if (GetParam().ends_with(".safetensors")) return;
  EXPECT_TRUE(refuses([&] { taken(names, "*" + GetParam()); }, {"only validation"}));
  EXPECT_THAT(taken(names, "dev*"), ElementsAre(dev));
}

TEST_P(EachKind, ValidatesOnHeldOutFilesWhereThereAreAny) {
  const TokenOptions validating = {.held_out = HeldOut::kPrefer};
  const auto val = "val" + GetParam();
  const auto test = "test" + GetParam();
  for (const auto& training : {"train" + GetParam(), "corpus" + GetParam()}) {
    EXPECT_THAT(taken({training, val, test}), ElementsAre(training));
    EXPECT_THAT(taken({training, val, test}, "", validating), ElementsAre(val));
    EXPECT_THAT(taken({training, test}, "", validating), ElementsAre(test));
    EXPECT_THAT(taken({training}, "", validating), ElementsAre(training));
  }
}

INSTANTIATE_TEST_SUITE_P(FoundFiles, EachKind,
                         testing::Values(".bin", ".txt", ".csv", ".tar",
                                         "/chat_00000.safetensors"));

TEST(FoundFiles, AHeldOutFolderHoldsOutFilesThatAreNamedForTraining) {
  for (const std::string file :
       {"/train_00000.npy", "/train.bin", "/train.txt", "/train-0.tar", "/data/train/0.tar"}) {
    for (const std::string held_out : {"val", "wiki-test", "dev_set2"}) {
      const Names names = {"train" + file, held_out + file};
      EXPECT_THAT(taken(names), ElementsAre(names[0]));
      EXPECT_THAT(taken(names, "*" + file), ElementsAre(names[0]));
      EXPECT_THAT(taken(names, "{train," + held_out + "}"), ElementsAre(names[0]));
      EXPECT_THAT(taken(names, "", {.held_out = HeldOut::kPrefer}), ElementsAre(names[1]));
      EXPECT_THAT(taken(names, held_out), ElementsAre(names[1]));
    }
    EXPECT_TRUE(refuses([&] { taken({"dev" + file, "test" + file}); }, {"only validation"}));
  }
  for (const std::string other : {"val_wiki/train_00000.npy", "train/val_00001.npy"})
    EXPECT_THAT(taken({"train/train_00000.npy", other}), ElementsAre("train/train_00000.npy"));
}

TEST(FoundFiles, OtherFoldersAboveATrainingFileDoNot) {
  for (const std::string folder : {"test_run", "train_test", "train_val_split"})
    EXPECT_THAT(taken({folder + "/train.bin", folder + "/val.bin"}),
                ElementsAre(folder + "/train.bin"));
  const Names apart = {"dev/a/train_00000.npy", "b/train_00000.npy"};
  for (const char* pattern :
       {"{dev/a,b}", "{dev/a,b}/", "{dev/a,b}/*", "{dev/a,b}/train_00000.npy"})
    EXPECT_EQ(taken(apart, pattern), apart) << pattern;
  const Names named = {"a/val/train_00000.npy", "b/val/train_00000.npy"};
  for (const char* pattern : {"{a,b}/val", "{a,b}/val/", "{a,b}/val/*.npy", "*/val"})
    EXPECT_EQ(taken(named, pattern), named) << pattern;
}

TEST(FoundFiles, TitlesSourceCodeAndListedFilesHaveNoRoles) {
  EXPECT_EQ(taken({"Emma.txt", "The Turing test.txt"}).size(), 2);
  EXPECT_EQ(taken({"eval.c", "test.c", "train.c"}).size(), 3);
  EXPECT_EQ(taken({"a.txt", "val.txt"}, "{a,val}.txt").size(), 2);
  EXPECT_EQ(taken({"train.tar", "val.tar"}, "{train,val}.tar").size(), 2);
  EXPECT_TRUE(refuses([] { taken({"dev.en", "test.en"}); }, {"only validation"}));
}

TEST(FoundFiles, ASeriesThatLacksAShardIsRefusedUnlessThatIsAllowed) {
  const std::pair<Names, std::string> cases[] = {
      {{"a_00.bin", "a_01.bin", "a_03.bin"}, "a_02.bin"},
      {{"a_00000.npy", "a_00009.npy"}, "a_00001.npy"},
      {{"a_02.bin", "a_03.bin"}, "a_01.bin"},
      {{"part1.txt", "part2.txt", "part4.txt"}, "part3.txt"},
      {{"c4_0_text_document.bin", "c4_2_text_document.bin"}, "c4_1_text_document.bin"},
      {{"part-0-00000.npy", "part-2-00000.npy"}, "part-1-00000.npy"},
      {{"train_0.bin", "train_2.bin", "val_0.bin", "val_1.bin"}, "train_1.bin"},
      {{"s-00000-of-00003.tar", "s-00002-of-00003.tar"}, "s-00001-of-00003.tar"},
      {{"s-00000-of-00003.bin", "s-00001-of-00003.bin"}, "s-00002-of-00003.bin"},
      {{"s-00001-of-00003.bin", "s-00002-of-00003.bin"}, "s-00000-of-00003.bin' (or number 3)"},
      {{"0.tar", "1.tar.part"}, "1.tar.part"},
      {{"a.bin", "b.bin.zst"}, "b.bin.zst"},
      {{"chat_00001.safetensors"}, "chat_00000.safetensors"},
      {{"chat_00000.safetensors", "chat_00002.safetensors"}, "chat_00001.safetensors"}};
  for (const auto& each : cases) {
    const auto& names = each.first;
    EXPECT_TRUE(refuses([&] { taken(names); }, {each.second, "--allow-missing-shards"}));
    EXPECT_THAT(taken(names, "", {.storage = {.allow_missing_shards = true}}),
                testing::Contains(names[0]));
  }
  const Names gap = {"0.tar", "1.tar", "3.tar"};
  EXPECT_TRUE(refuses([&] { taken(gap, "*.tar"); }, {"2.tar"}));
  EXPECT_EQ(taken(gap, "{0,1,3}.tar"), gap);
}

TEST(FoundFiles, OrdinaryNumbersAreNoMissingShards) {
  const Names cases[] = {{"web_train_000001.bin", "web_train_000002.bin", "web_val_000000.bin"},
                         {"train_00.bin", "train_02.bin", "val_01.bin"},
                         {"a/00.bin", "a/01.bin", "b/02.bin", "b/03.bin"},
                         {"s-00001-of-00002.bin", "s-00002-of-00002.bin"},
                         {"s-0-of-2-9f3a1.bin", "s-1-of-2-b27c4.bin"},
                         {"part-0-00000.npy", "part-0-00001.npy", "part-1-00000.npy",
                          "part-2-00000.npy", "part-2-00001.npy"},
                         {"000000.tar", "001000.tar", "002000.tar"},
                         {"2019.txt", "2021.txt", "pg11.txt", "pg84.txt"},
                         {"2024-01-05.txt", "2024-01-08.txt", "2024-03-01.txt"},
                         {"conv1d.txt", "conv3d.txt", "sha1.h", "sha3.h"},
                         {"a.bin", "a.bin.zst", "a.bin.md5"}};
  for (const auto& names : cases) EXPECT_NO_THROW(taken(names)) << names[0];
  EXPECT_EQ(taken({"0.bin", "1.bin", "2.bin"}, "[02].bin").size(), 2);
  EXPECT_EQ(taken({"1-of-3.bin", "2-of-3.bin", "3-of-3.bin"}, "[12]-*").size(), 2);
}

}  // namespace
}  // namespace tandem::test
