#include "kernels/cuda/cubin_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <thread>

#include "io/file.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;

std::string cubin_of(const std::string& identity) { return std::string(5000, '\0') + identity; }

class CubinCache : public testing::Test {
 protected:
  /// Whether it had to compile. The result must be right either way.
  static bool compiles(const fs::path& place, const std::string& identity = "a") {
    bool compiled = false;
    const auto compile = [&] {
      compiled = true;
      return cubin_of(identity);
    };
    EXPECT_EQ(detail::cuda::cached_cubin(place, identity, compile), cubin_of(identity));
    return compiled;
  }
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder.path()), {}}; }

  Folder folder;
};

TEST_F(CubinCache, CompilesEachIdentityOnce) {
  const auto place = folder.path() / "not" / "there";
  EXPECT_TRUE(compiles(place, "a"));
  EXPECT_TRUE(compiles(place, "b"));
  EXPECT_FALSE(compiles(place, "a"));
  EXPECT_FALSE(compiles(place, "b"));
}

TEST_F(CubinCache, ADamagedOrMisplacedFileIsReplaced) {
  compiles(folder.path(), "b");
  const auto other = detail::InputFile(files().at(0)).head(1 << 20);
  fs::remove(files().at(0));
  compiles(folder.path());
  const auto path = files().at(0);
  const auto whole = detail::InputFile(path).head(1 << 20);
  auto flipped = whole;
  flipped[100] ^= 1;
  for (const auto& content : {std::string(), whole.substr(0, 7), whole.substr(0, 4096), whole + "x",
                              std::string(whole.size(), '\0'), flipped, other}) {
    folder.write(path.filename(), content);
    EXPECT_TRUE(compiles(folder.path()));
    EXPECT_FALSE(compiles(folder.path()));
  }
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(compiles(folder.path()));
  fs::remove(path);
  folder.write(path.filename() / "inside", "a folder has taken its name");
  EXPECT_TRUE(compiles(folder.path()));
  EXPECT_EQ(files().size(), 1);
}

// Rights do not stop root, but nobody can write under a file.
TEST_F(CubinCache, AFolderThatCannotBeWrittenCostsACompile) {
  for (const auto& place : {folder.write("file", "") / "kernels", fs::path()}) {
    EXPECT_TRUE(compiles(place));
    EXPECT_TRUE(compiles(place));
  }
}

TEST_F(CubinCache, AFullDiskLeavesNothingBehind) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const bool compiled = compiles(folder.path());
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(compiled);
  EXPECT_EQ(files().size(), 0);
}

TEST_F(CubinCache, ManyMayFillItAtOnce) {
  constexpr int kIdentities = 10;
  {
    std::vector<std::jthread> ranks(8);
    for (auto& rank : ranks) {
      rank = std::jthread([&] {
        for (int i = 0; i < kIdentities; ++i) compiles(folder.path(), std::to_string(i));
      });
    }
  }
  EXPECT_EQ(files().size(), kIdentities);
  for (int i = 0; i < kIdentities; ++i) EXPECT_FALSE(compiles(folder.path(), std::to_string(i)));
}

}  // namespace
}  // namespace tandem::test
