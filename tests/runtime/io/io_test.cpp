#include <gmock/gmock.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <ranges>

#include "io/bytes.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/json.h"
#include "io/output_file.h"
#include "io/text.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::detail {
namespace {

using test::Folder;
using test::refuses;
using testing::ElementsAre;

std::vector<std::string> names_in(const Folder& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path()))
    names.push_back(entry.path().filename());
  return names;
}

TEST(ReadFile, TakesAFileUpToItsLimitAndNamesOneThatItCannot) {
  const Folder folder;
  const auto path = folder.write("big", std::string(1 << 20, 'x'));
  EXPECT_EQ(read_file(path, 1).size(), 1 << 20);
  append_file(path, "x");
  EXPECT_TRUE(refuses([&] { read_file(path, 1); }, {path, "over 1 MiB"}));
  EXPECT_TRUE(refuses([&] { read_file(folder.path() / "none", 1); }, {"none", "No such file"}));
  const auto fifo = folder.path() / "fifo";
  ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { read_file(fifo, 1); }, {fifo, "not a regular file"}));
}

TEST(ReadText, DropsAByteOrderMarkAndRefusesUtf16) {
  const Folder folder;
  EXPECT_EQ(read_text(folder.write("a", "\xef\xbb\xbftext"), 1), "text");
  for (const auto& bytes : {std::string("\xff\xfe\x2d\x4e"), std::string("t\0x\0", 4)}) {
    const auto path = folder.write("b", bytes);
    EXPECT_TRUE(refuses([&] { read_text(path, 1); }, {path, "not UTF-8"}));
  }
}

TEST(WriteFile, AppendingAddsAndReplacingLeavesNoDraft) {
  const Folder folder;
  const auto path = folder.path() / "file";
  sync_file(path);
  EXPECT_EQ(read_file(path, 1), "");
  append_file(path, "ab");
  append_file(path, "c");
  sync_file(path);
  EXPECT_EQ(read_file(path, 1), "abc");

  const InputFile before(path);
  replace_file(path, "d");
  EXPECT_EQ(read_file(path, 1), "d");
  EXPECT_EQ(before.head(3), "abc") << "a reader keeps the version that it opened";
  publish(path, "ef");
  EXPECT_EQ(read_file(path, 1), "ef");
  EXPECT_THAT(names_in(folder), ElementsAre("file"));
}

TEST(WriteFile, AFailureNamesTheFileAndTheCause) {
  const Folder folder;
  const auto taken = folder.write("taken/inner", "").parent_path();
  EXPECT_TRUE(refuses([&] { append_file(taken, "x"); }, {taken, "Is a directory"}));
  EXPECT_TRUE(refuses([&] { publish(taken, "x"); }, {taken, "Is a directory"}));
  EXPECT_THAT(names_in(folder), ElementsAre("taken"));
}

TEST(ParseJson, RefusesBrokenAndDeepTextButNotRepeatedNames) {
  EXPECT_EQ(parse_json("\xef\xbb\xbf{\"a\": 1, \"a\": 2}").at("a"), 2);
  EXPECT_TRUE(refuses([] { parse_json("{\n\"a\": }"); }, {"line 2"}));
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(33)).is_array());
  EXPECT_TRUE(refuses([&] { parse_ordered_json(nested(34)); }, {"nested too deeply"}));
  EXPECT_TRUE(parse_json_or_null(nested(100'000)).is_null());
  EXPECT_TRUE(parse_json_or_null("{").is_null());
}

TEST(DumpJson, KeepsTheOrderAndReplacesBytesThatAreNotUtf8) {
  auto json = parse_ordered_json(R"({"b": 1, "a": 2})");
  json["a"] = "\xff";
  EXPECT_EQ(dump_json(json), "{\"b\":1,\"a\":\"\xef\xbf\xbd\"}");
  EXPECT_EQ(dump_json(parse_json("[1]"), 2), "[\n  1\n]");
}

TEST(Text, SplittingAndJoiningKeepEmptyParts) {
  EXPECT_THAT(split_text(",a,,b,", ','), ElementsAre("", "a", "", "b", ""));
  EXPECT_EQ(join(split_text(",a,,b,", ','), "; "), "; a; ; b; ");
  const std::map<std::string, int> splits = {{"train", 1}, {"val", 2}};
  EXPECT_EQ(quoted_list(std::views::keys(splits)), "'train', 'val'");
}

TEST(Text, OnlyAsciiLettersChangeCaseAndControlCharactersAreNotShown) {
  EXPECT_EQ(lower_case("@AZ[É"), "@az[É");
  EXPECT_EQ(excerpt("a\x1b[0m\n\x7f é"), "'a?[0m?? é'");
  EXPECT_EQ(excerpt(std::string(61, 'x')), "'" + std::string(60, 'x') + "...'");
}

TEST(Text, NumbersAreFormattedForPeopleOrExactly) {
  EXPECT_EQ(format_bytes(1.5 * (1 << 20)), "1.5 MiB");
  EXPECT_EQ(format_bytes(1 << 30), "1.00 GiB");
  EXPECT_EQ(to_number<double>(format_exact(0.1 + 0.2)), 0.1 + 0.2);
}

TEST(Bytes, NumbersAreLittleEndian) {
  std::string bytes;
  append_little_endian(bytes, 0xaa'04'03'82'01, 4);
  EXPECT_EQ(bytes, "\x01\x82\x03\x04");
  EXPECT_EQ(little_endian(bytes), 0x04'03'82'01);
}

TEST(Hashes, GiveTheirPublishedCheckValues) {
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(hash_bytes("a"), 0xaf63dc4c8601ec8c);
  EXPECT_EQ(Checksum().digits(), "2d06800538d394c2");
}

}  // namespace
}  // namespace tandem::detail
