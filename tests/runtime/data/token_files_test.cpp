#include <gmock/gmock.h>

#include <algorithm>

#include "data/tokens/token_windows.h"
#include "runtime/data/shard_bytes.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::concat;
using detail::TokenWindows;
using testing::ElementsAre;
using namespace std::string_view_literals;

auto open(const std::string& path, TokenOptions options = {}) {
  options.seq_len = std::max<std::int64_t>(options.seq_len, 1);
  return TokenWindows::open(path, options);
}

Tokens window(const TokenWindows& windows, std::int64_t index) {
  Tokens tokens(windows.seq_len() + 1);
  windows.read(index, tokens);
  return tokens;
}

Tokens stream_of(const std::shared_ptr<const TokenWindows>& windows) {
  Tokens tokens = {window(*windows, 0)[0]};
  for (std::int64_t i = 0; i < windows->size(); ++i) {
    const auto next = window(*windows, i);
    tokens.insert(tokens.end(), next.begin() + 1, next.end());
  }
  return tokens;
}

Tokens spread(int count, std::int64_t vocabulary) {
  Tokens tokens;
  for (std::int64_t i = 1; i <= count; ++i) tokens.push_back(i * i * 7919 % vocabulary);
  return tokens;
}

TEST(TokenFiles, AFolderIsItsTextsInPathOrderWithoutHiddenOnes) {
  const Folder folder;
  folder.write("b/c.txt.gz", gzipped("d") + gzipped("\xc3\xa9"));
  folder.write("a.txt", "ab");
  folder.write("b/a.txt", "");
  const Folder linked;
  linked.write("validation.h", "c");
  std::filesystem::create_directory_symlink(linked.path(), folder.path() / "b/b");
  folder.write(".git/index", "\0\0"sv);
  const auto windows = open(folder.path());
  EXPECT_TRUE(windows->is_text());
  EXPECT_THAT(stream_of(windows), ElementsAre('a', 'b', 'c', 'd', 0xc3, 0xa9));
}

TEST(TokenFiles, TextLosesItsByteOrderMarkAndCrlfIsPointedOut) {
  const Folder folder;
  const auto plain = open(folder.write("plain.txt", "a\nb"));
  const auto marked = open(folder.write("my text é.txt", "\xef\xbb\xbf\x61\nb"));
  EXPECT_THAT(stream_of(marked), ElementsAre('a', '\n', 'b'));
  EXPECT_EQ(marked->digest(), plain->digest());

  testing::internal::CaptureStderr();
  EXPECT_THAT(stream_of(open(folder.write("dos.txt", "a\r\n"))), ElementsAre('a', '\r', '\n'));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("dos.txt' has CRLF"));
}

TEST(TokenFiles, EveryFormatIsKnownByItsContentGzippedOrNot) {
  const Folder folder;
  const auto narrow = spread(1201, 50'257);
  const auto wide = spread(1201, 128'256);
  auto swapped = packed(wide, 4);
  for (auto at = swapped.begin(); at != swapped.end(); at += 4) std::reverse(at, at + 4);
  const std::pair<std::string, const Tokens&> files[] = {
      {packed(narrow, 2), narrow},
      {packed(narrow, 4), narrow},
      {packed(wide, 4), wide},
      {llmc_file(narrow, 2), narrow},
      {llmc_file(wide, 4), wide},
      {numpy_file(narrow), narrow},
      {numpy_file("{\"shape\":(1,1201L),'fortran_order':True,'descr':'<i8'}", packed(wide, 8), 2),
       wide},
      {numpy_file("{'descr': '>u4', 'fortran_order': False, 'shape': (1201,)}", swapped, 3), wide}};
  for (const auto& [bytes, tokens] : files) {
    for (const char* name : {"a.bin", "a.npy", "a"}) {
      EXPECT_EQ(stream_of(open(folder.write(name, bytes), {.seq_len = 600})), tokens);
      EXPECT_EQ(stream_of(open(folder.write(name, gzipped(bytes)))), tokens);
    }
  }
}

TEST(TokenFiles, AMegatronPairGoesByItsPrefixEitherFileOrItsFolder) {
  const Folder folder;
  const Tokens tokens = {1, 128'000, 3, 4, 5};
  folder.write("corpus_v1.2.bin", packed(tokens, 4));
  folder.write("corpus_v1.2.idx", megatron_index({2, 3}, 4, 4));
  for (const char* name : {"corpus_v1.2", "corpus_v1.2.bin", "corpus_v1.2.idx", "corpus*", ""})
    EXPECT_EQ(stream_of(open(folder.path() / name)), tokens) << name;

  const auto refused = [&](const std::string& index, const char* reason) {
    folder.write("corpus_v1.2.idx", index);
    return refuses([&] { open(folder.path()); }, {"corpus_v1.2.idx", reason});
  };
  EXPECT_TRUE(refused(megatron_index({2, 4}, 4, 4), "cut off: it ends at byte 20"));
  EXPECT_TRUE(refused(megatron_index({2, 3}, 7, 4), "not an integer"));
  EXPECT_TRUE(refused(megatron_index({2, 3}, 4, 4).replace(25, 1, "\x7f"), "cut off"));
  EXPECT_TRUE(refused("TNTIDX", "not a Megatron index"));
}

TEST(TokenFiles, RawShardsShareOneWidthWhichMayBeGiven) {
  const Folder folder;
  EXPECT_THAT(stream_of(open(folder.write("a.bin", "\x01\x02\xff\xff"))), ElementsAre(513, 65535));
  const auto few = folder.write("set/b.bin", packed({128'000, 2}, 4));
  EXPECT_THAT(stream_of(open(few, {.raw_dtype = TokenDtype::kUInt32})), ElementsAre(128'000, 2));
  for (const int vocabulary : {5, 65, 256}) {
    const auto letters = spread(2000, vocabulary);
    EXPECT_EQ(stream_of(open(folder.write("letters.bin", packed(letters, 2)))), letters);
  }
  folder.write("set/a.bin", packed(spread(100, 128'256), 4));
  EXPECT_EQ(stream_of(open(few.parent_path())).size(), 102);
  EXPECT_EQ(stream_of(open(few.parent_path(), {.raw_dtype = TokenDtype::kUInt16})).size(), 204);
  folder.write("set/c.bin", packed(spread(100, 50'257), 2));
  EXPECT_TRUE(refuses([&] { open(few.parent_path()); }, {"a.bin", "32-bit", "c.bin", "16-bit"}));
}

TEST(TokenFiles, ValidationShardsNeverEnterTraining) {
  const Folder folder;
  folder.write("val/web_val_000000.bin", llmc_file({8, 9}, 2));
  folder.write("val/web_train_000001.bin", llmc_file({1, 2}, 2));
  folder.write("val/interval_00002.npy", numpy_file({0}));
  folder.write("val/web_test_0.npy", numpy_file({7, 7}));
  folder.write("val/x/validation/0.npy", numpy_file({10}));
  for (const char* other : {"meta.pkl", "tokens.json", "input.txt", "prepare.py"})
    folder.write(concat("val/", other), "\x80\x04\0"sv);
  const auto windows = open(folder.path() / "val");
  EXPECT_THAT(stream_of(windows), ElementsAre(0, 1, 2));
  EXPECT_THAT(stream_of(windows->validation()), ElementsAre(8, 9, 10));
  EXPECT_EQ(windows->validation()->validation(), nullptr);
  EXPECT_THAT(stream_of(open(folder.path() / "val/*.bin")), ElementsAre(1, 2));
  EXPECT_THAT(stream_of(open(folder.path() / "val/*_val_*")), ElementsAre(8, 9));
  EXPECT_THAT(stream_of(open(folder.path() / "val/{web_train_000001.bin,interval_00002.npy}")),
              ElementsAre(1, 2, 0));

  folder.write("unnamed/shard_0.npy", numpy_file({3, 4}));
  folder.write("unnamed/test.npy", numpy_file({7, 7}));
  EXPECT_THAT(stream_of(open(folder.path() / "unnamed")), ElementsAre(3, 4));

  for (const char* part : {"train", "valid", "test"})
    folder.write(concat("text/wiki.", part, ".txt"), part);
  EXPECT_THAT(stream_of(open(folder.path() / "text")), ElementsAre('t', 'r', 'a', 'i', 'n'));
  EXPECT_EQ(stream_of(open(folder.path() / "text")->validation()).front(), 'v');
}

TEST(TokenFiles, OffsetsHave64BitsAndAStrayTokenIsNamedWithItsOwn) {
  const Folder folder;
  const auto path = folder.write("sparse.bin", "");
  std::ofstream(path, std::ios::binary).seekp(5'000'000'000) << packed({128'000}, 4);
  TokenOptions options = {.raw_dtype = TokenDtype::kUInt32};
  EXPECT_THAT(window(*open(path, options), 1'249'999'999), ElementsAre(0, 128'000));
  EXPECT_THAT(window(*open(path), 2'500'000'000), ElementsAre(128'000 % 65'536, 1));
  options.vocab_size = 128'000;
  EXPECT_TRUE(refuses([&] { window(*open(path, options), 1'249'999'999); },
                      {"sparse.bin", "token 128000", "byte 5000000000"}));
  const auto negative =
      numpy_file("{'descr':'<i2','fortran_order':False,'shape':(2,)}", packed({1, -100}, 2));
  EXPECT_TRUE(refuses([&] { open(folder.write("labels.npy", negative)); },
                      {"labels.npy", "token -100", concat("byte ", negative.size() - 2)}));
}

TEST(TokenFiles, TheDigestFollowsTheContentAndNeverChanges) {
  const Folder folder;
  auto tokens = spread(5000, 50'257);
  const auto digest = open(folder.write("a.npy", numpy_file(tokens)))->digest();
  EXPECT_EQ(digest, 13613458158543868582U) << "checkpoints store it";
  EXPECT_EQ(open(folder.write("moved/b.bin", llmc_file(tokens, 2)))->digest(), digest);
  ++tokens.back();
  EXPECT_NE(open(folder.write("a.npy", numpy_file(tokens)))->digest(), digest);
}

TEST(TokenFiles, NamesWhatItCannotUse) {
  const Folder folder;
  const auto refused = [&](const char* name, std::string_view content, const char* reason) {
    return refuses([&] { open(folder.write(name, content)); }, {"[TokenDataset]", name, reason});
  };
  const auto array = [](const char* type, const char* shape, const char* order = "False") {
    return numpy_file(
        concat("{'descr':", type, ",'fortran_order':", order, ",'shape':", shape, "}"), "12345678");
  };
  EXPECT_TRUE(refused("empty.txt", "", "empty"));
  EXPECT_TRUE(refused("odd.bin", "abc", "odd size"));
  EXPECT_TRUE(refused("a.bin", llmc_file({1, 2, 3}, 2).substr(0, 1028), "ends at byte 1028"));
  EXPECT_TRUE(refused("a.bin", llmc_file({1, 2, 3}, 4) + "more", "too long"));
  EXPECT_TRUE(refused("a.bin", llmc_file({1, 2, 3}, 4).substr(0, 8), "cut off"));
  EXPECT_TRUE(refused("a.bin", llmc_file({1, 2, 3}, 4).replace(4, 1, "\x02"), "version 2"));
  EXPECT_TRUE(refused("a.bin", packed({20240328, 2}, 4), "llm.c tokenizer"));
  EXPECT_TRUE(refused("a.bin", packed({20240522, 1}, 4), "llm.c evaluation"));
  EXPECT_TRUE(refused("a.bin", packed(spread(100, 50'257), 8), "64-bit"));
  EXPECT_TRUE(refused("a.npy", "\x93NUMPY", "cut off"));
  EXPECT_TRUE(refused("a.npy", "\x93NUMPY\x02\0\xff\xff\xff\xff"sv, "the limit is 65536"));
  EXPECT_TRUE(refused("a.npy", array("'<f4'", "(2,)"), "'<f4'"));
  EXPECT_TRUE(refused("a.npy", array("'|O'", "(2,)"), "'|O'"));
  EXPECT_TRUE(refused("a.npy", array("[('a','<u2')]", "(2,)"), "records"));
  EXPECT_TRUE(refused("a.npy", array("'<u2'", "(2,2)", "True"), "Fortran"));
  EXPECT_TRUE(refused("a.npy", array("'<u2'", "(999999999999,)"), "cut off"));
  EXPECT_TRUE(refused("a.npy", array("'<u2'", "(999999999999,999999999999)"), "damaged"));
  EXPECT_TRUE(refused("a.gz", gzipped("some text").substr(0, 20), "cut off"));
  EXPECT_TRUE(refused("a.gz", gzipped("some text").replace(12, 1, "x"), "damaged"));
  EXPECT_TRUE(refused("a.tgz", gzipped(numbered_shard(0, 1)), "tar archive"));
  EXPECT_TRUE(refused("a.xz", "\xfd\x37zXZ\0"sv, "xz"));
  EXPECT_TRUE(refused("wide.txt", "\xff\xfeh\0i\0"sv, "UTF-16"));
  EXPECT_TRUE(refuses([&] { open(folder.path() / "absent"); }, {"absent", "No such file"}));
  EXPECT_TRUE(refuses([&] { open(folder.path() / "b*"); }, {"no file matches", "b*"}));
  EXPECT_TRUE(refuses([&] { open(folder.write("set/photo", "\xff\xd8\0\0"sv).parent_path()); },
                      {"photo", "not text"}));
}

TEST(TokenFiles, AMappedFileThatShrinksIsAnErrorAndNoCrash) {
  const Folder folder;
  for (const std::int64_t left : {3, 100'001, 195'000}) {
    const auto path = folder.write("shrinking.txt", std::string(195'002, 'a'));
    const auto windows = open(path, {.seq_len = 1000});
    std::filesystem::resize_file(path, left);
    EXPECT_TRUE(refuses([&] { window(*windows, 194); },
                        {"shrinking.txt", concat("cut off at byte ", left)}));
  }
}

}  // namespace
}  // namespace tandem::test
