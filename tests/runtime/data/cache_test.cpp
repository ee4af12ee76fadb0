#include "data/storage/cache.h"

#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <thread>

#include "data/storage/parallel.h"
#include "data/storage/storage.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::Cache;
using detail::Extent;

// Byte i is i modulo 251.
struct Source final : detail::Blob {
  Source() : Blob("source", 1 << 20) {}
  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    ++reads;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (fails) throw Error("the source fails");
    for (std::int64_t i = 0; i < bytes; ++i)
      static_cast<char*>(to)[i] = static_cast<char>((offset + i) % 251);
  }
  mutable std::atomic<int> reads = 0;
  bool fails = false;
};

class CacheTest : public testing::Test {
 protected:
  Extent piece(std::int64_t number) const { return {source, number * 1000, (number + 1) * 1000}; }
  StorageOptions options(std::int64_t cap) const {
    return {.cache_folder = folder.path(), .cache_bytes = cap};
  }
  Cache cache(std::int64_t cap = 4500) const { return Cache(options(cap)); }
  std::uintmax_t bytes_kept() const {
    std::uintmax_t bytes = 0;
    for (const auto& file : std::filesystem::directory_iterator(folder.path() / "extents"))
      bytes += file.file_size();
    return bytes;
  }

  Folder folder;
  std::shared_ptr<Source> source = std::make_shared<Source>();
};

TEST_F(CacheTest, FetchesAnExtentOnceForAllWhoWantIt) {
  detail::in_parallel(32, 8, [&](std::size_t i) {
    const auto number = static_cast<std::int64_t>(i / 8);
    EXPECT_EQ(cache().open(piece(number))->some(999, 1)[0],
              static_cast<char>((number * 1000 + 999) % 251));
  });
  EXPECT_EQ(source->reads, 4);
}

TEST_F(CacheTest, EvictsTheLeastRecentlyUsedAndNothingThatIsNotItsOwn) {
  const auto notes = folder.write("extents/notes.txt", "");
  // After its first fetch, each learns of the other's extents from the ledger.
  const std::array<Cache, 2> caches = {cache(), cache()};
  const auto held = caches[0].open(piece(1));
  for (int i = 2; i < 20; ++i) {
    caches[0].open(piece(0));
    caches[i % 2].prefetch(piece(i));
    EXPECT_LE(bytes_kept(), 4500);
  }
  EXPECT_EQ(source->reads, 20);
  EXPECT_FALSE(cache().touch(piece(1)));
  EXPECT_EQ(held->some(4, 1)[0], 0) << "what is open stays readable";
  EXPECT_TRUE(std::filesystem::exists(notes));
}

TEST_F(CacheTest, StaysWithinACapThatItsExtentsWouldFillToTheByte) {
  for (std::int64_t cap = 2999; cap <= 3009; ++cap) {
    std::filesystem::remove_all(folder.path() / "extents");
    const auto capped = cache(cap);
    for (int i = 0; i < 5; ++i) {
      capped.open(piece(i));
      EXPECT_LE(bytes_kept(), cap) << "after extent " << i;
    }
  }
}

TEST_F(CacheTest, StaysWithinItsCapAfterACrashLeftTheLedgerBehind) {
  for (int i = 0; i < 4; ++i) cache().open(piece(i));
  folder.write("extents/ledger", std::string(8, '\0'));
  cache().open(piece(4));
  EXPECT_LE(bytes_kept(), 4500);
  EXPECT_TRUE(cache().touch(piece(3)));
}

TEST_F(CacheTest, AsksForTheLeastCapThatHoldsTheData) {
  const Extent whole = {source, 0, 3000};
  EXPECT_TRUE(refuses([&] { cache(3007).open(whole); }, {"3007 bytes"}));
  EXPECT_TRUE(refuses([&] { detail::Storage(options(3007)).check_room(3000, 3000, 3000); },
                      {"cache_bytes is 3007", "3008"}));
  detail::Storage storage(options(3008));
  storage.check_room(3000, 3000, 3000);
  storage.cache().open(whole);
  EXPECT_EQ(bytes_kept(), 3008);
}

TEST_F(CacheTest, KeepsNothingOfAFetchThatFailedOrWhoseProcessDied) {
  const auto abandoned = folder.write("extents/1-2-3.extent-draft", std::string(4000, 'x'));
  source->fails = true;
  EXPECT_TRUE(refuses([&] { cache().open(piece(0)); }, {"the source fails"}));
  EXPECT_FALSE(std::filesystem::exists(abandoned));
  EXPECT_LT(bytes_kept(), 100);
  source->fails = false;
  EXPECT_EQ(cache().open(piece(0))->some(7, 1)[0], 7);
}

TEST_F(CacheTest, SaysHowToGetAnotherFolderOrMoreRoom) {
  EXPECT_TRUE(refuses([&] { cache().open({source, 0, 5000}); }, {"4500 bytes", "cache_bytes"}));
  EXPECT_TRUE(refuses([&] { Cache({.cache_folder = folder.write("file", "")}); },
                      {"file", "TANDEM_DATA_CACHE"}));
}

}  // namespace
}  // namespace tandem::test
