#include "data/token_files.h"

#include <gmock/gmock.h>

#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::TokenFiles;
using testing::ElementsAre;
using namespace std::string_view_literals;

std::vector<std::int64_t> read(const TokenFiles& files, std::int64_t start, int count,
                               std::int64_t vocabulary = 65536) {
  std::vector<std::int64_t> tokens(count);
  files.read(start, tokens, vocabulary);
  return tokens;
}

TEST(TokenFiles, AFolderIsItsTextsInPathOrderWithoutHiddenOnes) {
  const Folder folder;
  folder.write("b/c.txt", "d\xc3\xa9");
  folder.write("a.txt", "ab");
  folder.write("b/a.txt", "");
  const Folder linked;
  linked.write("b.txt", "c");
  std::filesystem::create_directory_symlink(linked.path(), folder.path() / "b/b");
  folder.write(".git/index", "\0\0"sv);
  const TokenFiles files(folder.path());
  EXPECT_TRUE(files.is_text());
  EXPECT_EQ(files.size(), 6);
  EXPECT_THAT(read(files, 1, 5), ElementsAre('b', 'c', 'd', 0xc3, 0xa9));
}

TEST(TokenFiles, RawTokensAreKnownByNameOrContent) {
  const Folder folder;
  EXPECT_THAT(read(TokenFiles(folder.write("a.bin", "\x01\x02\xff\xff")), 0, 2),
              ElementsAre(513, 65535));
  EXPECT_THAT(read(TokenFiles(folder.write("a.tokens", "\x07\0\x01\x02"sv)), 0, 2),
              ElementsAre(7, 513));
}

TEST(TokenFiles, OffsetsHave64BitsAndAStrayTokenIsNamedWithItsOwn) {
  const Folder folder;
  const auto path = folder.write("sparse.bin", "");
  std::ofstream(path, std::ios::binary).seekp(5'000'000'000) << "\x10\x27";
  const TokenFiles files(path);
  EXPECT_THAT(read(files, 2'499'999'999, 2), ElementsAre(0, 10'000));
  EXPECT_TRUE(refuses([&] { read(files, 2'499'999'999, 2, 10'000); },
                      {"sparse.bin", "token 10000", "byte 5000000000"}));
}

TEST(TokenFiles, NamesWhatItCannotUse) {
  const Folder folder;
  const auto refused = [&](const char* name, std::string_view content, const char* reason) {
    return refuses([&] { TokenFiles{folder.write(name, content)}; }, {name, reason});
  };
  EXPECT_TRUE(refused("empty.txt", "", "empty"));
  EXPECT_TRUE(refused("odd.bin", "abc", "odd size"));
  EXPECT_TRUE(refused("llmc.bin", "\x88\xd8\x34\x01\x01\0\0\0"sv, "llm.c"));
  EXPECT_TRUE(refused("llama3.bin", "\xa1\xd9\x34\x01\x07\0\0\0"sv, "llm.c"));
  EXPECT_TRUE(refused("a.npy", "\x93NUMPY", "NumPy"));
  EXPECT_TRUE(refused("a.gz", "\x1f\x8b\x08\0"sv, "gzip"));
  EXPECT_TRUE(refused("a.xz", "\xfd\x37zXZ\0"sv, "xz"));
  std::string wide;
  for (int i = 0; i < 100; ++i) wide += "\x09\xf4\x01\0"sv;
  EXPECT_TRUE(refused("wide.bin", wide, "32-bit"));
  EXPECT_TRUE(refused("wide.txt", "\xff\xfeh\0i\0"sv, "UTF-16"));
  EXPECT_TRUE(refuses([&] { TokenFiles{folder.path() / "absent"}; }, {"absent", "No such file"}));
  EXPECT_TRUE(refuses([&] { TokenFiles{folder.write("set/train.bin", "ab").parent_path()}; },
                      {"train.bin", "not text"}));

  const auto shrinking = folder.write("shrinking.txt", "abcdef");
  const TokenFiles files(shrinking);
  std::filesystem::resize_file(shrinking, 3);
  EXPECT_TRUE(refuses([&] { read(files, 0, 6); }, {"shrinking.txt", "cut off at byte 3"}));
}

}  // namespace
}  // namespace tandem::test
