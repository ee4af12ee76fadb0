#include "tandem/name_patterns.h"

#include "support/errors.h"

namespace tandem::test {
namespace {

TEST(NamePatterns, MatchWholePartsOfAName) {
  const auto matches = [](const char* pattern) {
    return NamePatterns("--freeze", {pattern}).match("model.layers.12.self_attn.q_proj.weight");
  };
  for (const auto* pattern : {"q_proj", "*_proj", "[qv]_proj", "model", "weight", "layers.12",
                              "layers.1?", "layers.*.q_proj", "*", "^model.layers", "*.weight"})
    EXPECT_TRUE(matches(pattern)) << pattern;
  for (const auto* pattern :
       {"proj", "q", "layers.1", "layers.?", "layers.2", "^layers", "layers.q_proj", "^", "."})
    EXPECT_FALSE(matches(pattern)) << pattern;
  EXPECT_FALSE(NamePatterns().match("weight"));
}

TEST(NamePatterns, NameOneThatMatchedNothingAndWhatItCouldHaveMatched) {
  NamePatterns patterns("--freeze", {"mlp", "up", "embed"});
  for (const auto* name : {"layers.0.mlp.up", "layers.1.mlp.up", "head"}) patterns.match(name);
  EXPECT_TRUE(refuses([&] { patterns.check_all_matched(); },
                      {"--freeze 'embed' matches nothing", "like 'layers.0.mlp.up', 'head'"}));
  EXPECT_TRUE(patterns.match("embed.weight"));
  patterns.check_all_matched();
  EXPECT_TRUE(refuses([] { NamePatterns("--freeze", {"a", ""}).empty(); }, {"--freeze", "empty"}));
}

}  // namespace
}  // namespace tandem::test
