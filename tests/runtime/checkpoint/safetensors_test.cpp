#include "io/safetensors.h"

#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::open_safetensors;

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"BF16","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}";
}

TEST(Safetensors, FindsTensorsInTheFilesThatAnIndexLists) {
  const Folder folder;
  const auto header = R"({"__metadata__":{"format":"pt"},)" + entry("b", "[]", "[4,6]") + "," +
                      entry("a", "[1,2]", "[0,4]") + "}  ";
  folder.write("one", safetensors(header, "aaaabb"));
  folder.write("two", safetensors("{" + entry("c", "[0,3]", "[0,0]") + "}", ""));
  folder.write("model.safetensors.index.json", R"({"weight_map":{"a":"one","b":"one","c":"two"}})");
  const auto tensors = open_safetensors(folder.path());
  EXPECT_EQ(tensors.size(), 3);
  EXPECT_THAT(tensors.at("a").shape, testing::ElementsAre(1, 2));
  EXPECT_EQ(tensors.at("b").offset, 8 + header.size() + 4);

  folder.write("model.safetensors.index.json", R"({"weight_map":{"a":"../one"}})");
  EXPECT_TRUE(refuses([&] { open_safetensors(folder.path()); }, {"outside its folder"}));
}

TEST(Safetensors, NamesTheFaultOfADamagedFile) {
  const Folder folder;
  const auto refused = [&](const std::string& content, const char* reason) {
    return refuses([&] { open_safetensors(folder.write("bad.safetensors", content)); },
                   {"bad.safetensors", reason});
  };
  const auto with = [](const std::string& entries) {
    return safetensors("{" + entries + "}", "abcd");
  };
  EXPECT_TRUE(refused("abc", "length of a header"));
  EXPECT_TRUE(refused(std::string(64, '\x7f'), "length of a header"));
  EXPECT_TRUE(refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS"));
  EXPECT_TRUE(refused(with(entry("a", "[4]", "[0,8]")), "cut off"));
  EXPECT_TRUE(refused(with(entry("a", "[1]", "[0,4]")), "do not fit"));
  EXPECT_TRUE(refused(with(entry("a", "[1]", "[2,4]")), "gap"));
  EXPECT_TRUE(refused(with(entry("a", "[-2]", "[0,4]")), "-2 is not a size"));
  EXPECT_TRUE(refused(with(entry("a", "[4294967296,4294967296]", "[0,4]")), "overflows"));
  EXPECT_TRUE(
      refused(with(entry("a", "[2]", "[0,4]") + "," + entry("a", "[2]", "[0,4]")), "twice"));
  EXPECT_TRUE(refused(with(entry("a", std::string(100'000, '['), "[0,4]")), "nested too deeply"));
}

}  // namespace
}  // namespace tandem::test
