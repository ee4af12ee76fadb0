#include <gmock/gmock.h>
#include <malloc.h>

#include <random>

#include "checkpoint/stored.h"
#include "runtime/checkpoint/readers.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::Manifest;

Manifest example() {
  return {.step = 3,
          .ranks = 2,
          .entries = {{"model", "engine"}},
          .settings = {{"a \"quoted\"\n", "é"}},
          .values = {{"model/count", "1"}},
          .tensors = {{"model/a", {{"model/a", "F32", {2, 3}}, false, {{0, 0, 4}, {1, 4, 6}}}},
                      {"model/b", {{"model/b", "U8", {}}, true}}},
          .files = {{Manifest::part_name(0), {10, "0"}},
                    {Manifest::part_name(1), {10, "0"}},
                    {"files/c", {1, "0"}}},
          .best = 2,
          .bases = {{"model",
                     {.frozen = {{"w", {{2, 3}, 0xfedcba9876543210, "/base", "stored.w"}}},
                      .adapters = {{"w", {"a", "b", 0.1}}}}}}};
}

std::string mutated(std::string text, std::mt19937& random) {
  const char* tokens[] = {
      "-1", "9223372036854775807", "4294967296", "1e999", "0", "7", "[]", "{}", "null", "\"\"", ",",
      "../"};
  for (auto edits = 1 + (random() % 2); edits > 0; --edits) {
    const auto place = random() % text.size();
    const std::string fill[] = {tokens[random() % std::size(tokens)],
                                {static_cast<char>(random())},
                                text.substr(random() % text.size(), random() % 20)};
    text.replace(place, random() % 3, fill[random() % 3]);
  }
  return text;
}

TEST(Manifest, ComesBackAndNoticesAnyChangedByte) {
  const auto text = example().text();
  EXPECT_EQ(Manifest::parse(text).settings, example().settings);
  EXPECT_EQ(Manifest::parse(text).text(), text);
  EXPECT_EQ(detail::Checksum().digits(),
            "2d06800538d394c2");  // XXH3's published value for no input
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto changed = text;
    changed[i] ^= 1;
    EXPECT_TRUE(refuses([&] { Manifest::parse(changed); }, {"checksum"})) << i;
  }
}

TEST(Manifest, NamesWhatCannotBeTrue) {
  const auto refused = [](const std::function<void(Manifest&)>& edit, const char* reason) {
    auto manifest = example();
    edit(manifest);
    return refuses([&] { Manifest::parse(manifest.text()).check_complete(); }, {reason});
  };
  EXPECT_TRUE(refused([](auto& m) { m.tensors["model/a"].ranges[1].begin = 3; }, "overlap"));
  EXPECT_TRUE(refused([](auto& m) { m.tensors["model/a"].ranges[1].rank = 2; }, "overlap"));
  EXPECT_TRUE(refused([](auto& m) { m.tensors["model/a"].ranges.pop_back(); }, "4 of 6"));
  EXPECT_TRUE(
      refused([](auto& m) { m.tensors["model/a"].shape = {1LL << 40, 1LL << 40}; }, "overflows"));
  EXPECT_TRUE(refused([](auto& m) { m.ranks = 1 << 30; }, "more than"));
  EXPECT_TRUE(refused([](auto& m) { m.ranks = 3; }, "does not list rank-00002"));
  EXPECT_TRUE(refused([](auto& m) { m.files["files/../../x"] = {}; }, "not a plain file name"));
}

TEST(Manifest, ALaterRankHoldsEarlierElementsOnlyInAFormatThatEarlierReleasesDoNotOpen) {
  const auto merged = [](const std::vector<Manifest::Range>& ranges) {
    auto manifest = example();
    manifest.tensors.clear();
    for (const auto& range : ranges) {
      auto part = example();
      part.tensors["model/a"].ranges = {range};
      manifest.merge(part);
    }
    return Manifest::parse(manifest.text());
  };
  EXPECT_EQ(merged({{0, 0, 4}, {1, 4, 6}}).version, 1);
  auto reversed = merged({{0, 2, 6}, {1, 0, 2}});
  EXPECT_EQ(reversed.version, 3);
  reversed.check_complete();
  reversed.version = 2;
  EXPECT_TRUE(refuses([&] { reversed.check_complete(); }, {"leave a gap"}));
  EXPECT_TRUE(refuses([&] { merged({{0, 2, 6}, {1, 0, 3}}).check_complete(); }, {"overlap"}));
  EXPECT_TRUE(refuses([&] { merged({{1, 2, 6}, {0, 0, 2}}).check_complete(); }, {"their ranks"}));
}

TEST(Readers, RefuseAbsurdSizesBeforeTheyTakeMemory) {
  const Folder folder;
  const auto heap = [] { return mallinfo2().arena + mallinfo2().hblkhd; };
  const auto before = heap();
  std::filesystem::resize_file(folder.write("manifest.json", ""), 1LL << 36);
  EXPECT_TRUE(refuses([&] { detail::StoredCheckpoint{folder.path()}; }, {"over 128 MiB"}));
  const auto sparse = folder.write("sparse", std::string("\0\0\0\0\1\0\0\0{", 9));
  std::filesystem::resize_file(sparse, 1LL << 36);
  EXPECT_TRUE(refuses([&] { detail::open_safetensors(sparse); }, {"length of a header"}));
  std::string many = R"({"a":[)";
  for (int i = 0; i < 3'000'000; ++i) many += "{},";
  EXPECT_TRUE(
      refuses([&] { detail::open_safetensors(folder.write("many", safetensors(many, ""))); },
              {"over 1000000 values"}));
  EXPECT_LT(heap(), before + (64 << 20));
}

TEST(Readers, SurviveSeededMutations) {
  const Folder folder;
  const auto text = example().text();
  const detail::TensorSpec specs[] = {{"a", "F32", {1, 1}}, {"b", "BF16", {2}}, {"c", "U8", {0}}};
  const auto header = detail::safetensors_header(specs).substr(8);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int accepted[2] = {};
  constexpr int kCases = 3000;
  for (int i = 0; i < kCases; ++i) {
    accepted[0] += read_manifest(mutated(text.substr(text.find('\n') + 1), random)) ? 1 : 0;
    accepted[1] +=
        read_safetensors(folder.write("file", safetensors(mutated(header, random), "12345678")))
            ? 1
            : 0;
  }
  EXPECT_THAT(accepted, testing::Each(testing::AllOf(testing::Gt(50), testing::Lt(kCases / 2))));
}

}  // namespace
}  // namespace tandem::test
