// Collectives on memory that the ranks of one host read from each other.
#include "cpu/window.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <thread>

#include "collectives/test_world.h"
#include "support/job.h"
#include "support/windows.h"

namespace tandem::test {
namespace {

using detail::Group;
using detail::Window;

constexpr std::size_t kPart = 10'007;  // several pieces of a sum, and no whole page

std::shared_ptr<void> allocate(Group group) {
  const auto floats = 3 + (kPart * group.among(world().size()).size);
  return backend().communicator().allocate_registered(floats * sizeof(float), group);
}

/// Each rank refills its buffer as soon as its own collective has ended, however late the others
/// are.
void expect_collectives(const std::shared_ptr<void>& memory, Group group) {
  const int rank = world().rank();
  const std::size_t own = group.index(rank) * kPart;
  const std::span whole(static_cast<float*>(memory.get()) + 3, kPart * group.size);
  for (int round = 0; round < 8; ++round) {
    // Sums of these depend on their order.
    const auto value = [&](int of, std::size_t i) {
      return 1.F / static_cast<float>(1 + round + (7 * of) + (i % 97));
    };
    std::vector<float> mine(whole.size());
    for (std::size_t i = 0; i < mine.size(); ++i) mine[i] = value(rank, i);
    // In the window, and then by messages in memory of the test's own.
    const auto both_ways = [&](const std::function<void(float*, float*)>& collective) {
      std::vector<float> results[2];
      auto apart = mine;
      if (rank == round % world().size()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      std::ranges::copy(mine, whole.begin());
      for (const int way : {0, 1}) {
        const auto operand = way == 0 ? whole : std::span(apart);
        std::vector<float> other(mine.rbegin(), mine.rend());
        collective(operand.data(), other.data());
        backend().drain();
        results[way].assign(operand.begin(), operand.end());
        std::ranges::fill(operand, -1);
        results[way].insert(results[way].end(), other.begin(), other.end());
      }
      EXPECT_TRUE(results[0] == results[1]) << round;
    };
    const bool in_place = round % 2 == 0;
    both_ways([&](float* all, float* other) {
      communicator().all_gather(in_place ? all + own : other, all, kPart, detail::DType::kFloat32,
                                group);
    });
    both_ways([&](float* all, float* other) {
      communicator().reduce_scatter(all, in_place ? all + own : other, kPart, group);
    });
    both_ways([&](float* all, float* other) {
      communicator().all_to_all(all, other, kPart * sizeof(float), group);
    });
  }
}

class Windows : public testing::Test {
 protected:
  void SetUp() override {
    if (world().device_kind() != DeviceKind::kCpu || world().size() == 1 ||
        world().local_size() < world().size())
      GTEST_SKIP() << "needs CPU ranks on one host";
  }
  void TearDown() override {
    EXPECT_EQ(mapped_windows(), 0);
    EXPECT_EQ(Window::live_bytes(), 0);
  }
};

TEST_F(Windows, GiveTheSameBitsAsMessagesInEveryGroup) {
  const int ranks = world().size();
  for (const auto group : {Group{1, ranks}, Group{1, 2}, Group{2, 2}}) {
    if (ranks % (group.stride * group.size) != 0) continue;
    const auto memory = allocate(group);
    expect_collectives(memory, group);
    EXPECT_EQ(mapped_windows(), group.size);
  }
}

TEST_F(Windows, OfAnotherGroupHoldOperandsThatTravelInMessages) {
  const int ranks = world().size();
  if (ranks % 2 != 0 || ranks == 2) GTEST_SKIP() << "needs several pairs";
  const auto memory = allocate({});
  for (const auto group : {Group{2, ranks / 2}, Group{1, ranks}, Group{1, 2}})
    expect_collectives(memory, group);
}

TEST_F(Windows, AllFallBackToMessagesIfOneRankGetsNone) {
  for (const auto resource : {RLIMIT_FSIZE, RLIMIT_NOFILE}) {
    rlimit usual{};
    getrlimit(resource, &usual);
    const rlimit none{is_last_rank() ? 0 : usual.rlim_cur, usual.rlim_max};
    setrlimit(resource, &none);
    const auto memory = allocate({});
    setrlimit(resource, &usual);
    expect_collectives(memory, {1, world().size()});
    EXPECT_EQ(mapped_windows(), is_last_rank() ? 0 : 1);
  }
}

// The last rank takes longer, as the pages that it writes to are new.
TEST_F(Windows, NoRankEndsACollectiveWhileAnotherStillReads) {
  constexpr std::size_t kBytes = 1 << 24;
  const auto bytes = kBytes * world().size();
  const auto memory = backend().communicator().allocate_registered(bytes, {});
  const std::span from(static_cast<char*>(memory.get()), bytes);
  const auto to = std::make_unique_for_overwrite<char[]>(bytes);
  std::ranges::fill(from, 1);
  if (!is_last_rank()) std::fill_n(to.get(), bytes, 0);
  communicator().all_to_all(from.data(), to.get(), kBytes, {});
  backend().drain();
  for (std::size_t end = kBytes; end <= bytes; end += kBytes) from[end - 1] = 2;
  for (std::size_t end = kBytes; end <= bytes; end += kBytes) EXPECT_EQ(to[end - 1], 1);
}

TEST(Window, IsMadeOnlyForSeveralRanksOnOneHost) {
  if (world().device_kind() != DeviceKind::kCpu) GTEST_SKIP() << "needs CPU ranks";
  EXPECT_EQ(allocate({}) != nullptr, world().size() > 1 && world().local_size() == world().size());
  EXPECT_EQ(allocate({1, 1}), nullptr);
}

TEST(Window, MapsOnlyTheVeryFileOfTheSameSize) {
  const Window first(100);
  const auto maps = [](Window::Address address) {
    Window own(100);
    return own.map(std::array{own.address(), address}, 0);
  };
  EXPECT_TRUE(maps(first.address()));
  auto stranger = first.address();
  ++stranger.key;
  EXPECT_FALSE(maps(stranger));
  const Window larger(200);
  EXPECT_FALSE(maps(larger.address()));
}

}  // namespace
}  // namespace tandem::test
