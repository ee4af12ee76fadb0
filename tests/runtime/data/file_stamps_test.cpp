#include "data/file_stamps.h"

#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "data/tar/tar_shards.h"
#include "data/tokens/token_windows.h"
#include "io/bytes.h"
#include "runtime/data/shard_bytes.h"
#include "support/folder.h"
#include "tandem/error.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using detail::concat;
using detail::FileStamps;

FileStamps stamps_of(const std::vector<DataFile>& files) {
  return FileStamps([files] { return files; });
}

FileStamps::Edited edited(const FileStamps& now, const std::vector<std::string>& records) {
  return now.edited_since(static_cast<int>(records.size()), [&](int i) { return records[i]; });
}

void touch(const fs::path& path) {
  fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(1));
}

TEST(FileStamps, NoticeAnotherSizeOrTimeAtOnePathHoweverItIsSpelled) {
  const Folder folder;
  const auto a = folder.write("set/a", "1");
  const auto b = folder.write("set/b", "2");
  const auto then = stamps_of({{a}, {b}}).bytes();
  fs::permissions(a, fs::perms::owner_read);
  EXPECT_EQ(edited(stamps_of({{b}, {a}}), {then}).count, 0);

  const auto time = fs::last_write_time(b);
  fs::last_write_time(folder.write("set/b", "22"), time);
  EXPECT_EQ(edited(stamps_of({{a}, {b}}), {then}).first, b);
  touch(a);
  EXPECT_EQ(edited(stamps_of({{a}, {b}}), {then}).count, 2);
  fs::create_directory_symlink(a.parent_path(), folder.path() / "link");
  EXPECT_EQ(edited(stamps_of({{folder.path() / "link/./a"}}), {then}).count, 1);
  EXPECT_EQ(edited(stamps_of({{folder.write("moved/a", "3")}}), {then}).count, 0);
}

TEST(FileStamps, ACopyMayBeThatOfAnyHostThatSaved) {
  const auto host = [](const char* version) { return stamps_of({{"s3://data/a", version}}); };
  const std::vector<std::string> records = {"", host("1").bytes(), "", host("2").bytes()};
  EXPECT_EQ(edited(host("1"), records).count, 0);
  EXPECT_EQ(edited(host("2"), records).count, 0);
  EXPECT_EQ(edited(host("3"), records).first, "s3://data/a");
}

TEST(FileStamps, TakeSixteenBytesAFileAndReadOneRecordUnlessItDiffers) {
  const auto many = [](const char* folder) {
    std::vector<DataFile> files(100'000);
    for (std::size_t i = 0; i < files.size(); ++i) files[i] = {concat(folder, i), "1"};
    return stamps_of(files);
  };
  const auto then = many("s3://here/").bytes();
  EXPECT_EQ(then.size(), 1'600'000);
  EXPECT_EQ(detail::little_endian(then.substr(0, 8)), 17569321753971066160U)
      << "checkpoints store it";
  for (const char* folder : {"s3://here/", "s3://there/"}) {
    int reads = 0;
    const auto read = [&](int /*rank*/) {
      ++reads;
      return std::string(then);
    };
    EXPECT_EQ(many(folder).edited_since(1024, read).count, 0);
    EXPECT_EQ(reads, 1);
  }
}

TEST(FileStamps, AreThoseOfTheStoredShardsAsTheyWereOpened) {
  const Folder folder;
  const auto text = folder.write("text/a.txt.gz", gzipped("some text"));
  const auto tar = folder.write("tar/a.tar", numbered_shard(0, 2));
  const auto open = [&] {
    auto files = detail::TokenWindows::open(text.parent_path(), {.seq_len = 2})->data_files();
    files.push_back(detail::TarShards(tar.parent_path(), 0, {}).data_files().at(0));
    return files;
  };
  const auto opened = open();
  EXPECT_EQ(stamps_of(opened).bytes(), stamps_of({{text}, {tar}}).bytes());
  touch(text);
  touch(tar);
  EXPECT_EQ(edited(stamps_of(open()), {stamps_of(opened).bytes()}).count, 2);
}

}  // namespace
}  // namespace tandem::test
