#include <gtest/gtest.h>

#include <cstring>
#include <ctime>
#include <numeric>
#include <thread>

#include "collectives/test_world.h"
#include "io/divisors.h"
#include "support/device_memory.h"
#include "support/errors.h"
#include "support/job.h"

namespace tandem::test {
namespace {

using detail::DType;
using detail::Reduction;

// Beside none and a few, one that takes several chunks and ends inside one.
constexpr std::size_t kCounts[] = {0, 1, 7, 300'001};

float value_at(int rank, std::size_t index) {
  return static_cast<float>((index % 1009) + (1000 * rank));
}

TEST(Communicator, AllGatherJoinsThePartsInRankOrder) {
  for (const auto count : kCounts) {
    for (const bool in_place : {false, true}) {
      std::vector<float> expected(count * world().size());
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] = value_at(static_cast<int>(i / count), i);
      }
      const auto first = count * world().rank();
      std::vector<float> mine(expected.size(), -1);
      std::copy_n(expected.data() + first, count, mine.data() + first);
      const DeviceMemory<float> source(mine);
      const DeviceMemory<float> whole(in_place ? mine : std::vector<float>(mine.size(), -1));
      communicator().all_gather((in_place ? whole : source).data() + first, whole.data(), count,
                                DType::kFloat32);
      EXPECT_EQ(whole.read(), expected) << count;
    }
  }
}

TEST(Communicator, AllToAllAndSumStayWithinAGroup) {
  const int rank = world().rank();
  const int ranks = world().size();
  const int pair = ranks % 2 == 0 ? 2 : 1;
  for (const auto group :
       {detail::Group{1, ranks}, detail::Group{1, pair}, detail::Group{pair, ranks / pair}}) {
    backend().drain();
    backend().communicator().create_group(group);
    for (const auto count : kCounts) {
      std::vector<float> mine(count * group.size);
      std::vector<float> arrivals(mine.size());
      std::vector<float> sums(count);
      for (std::size_t i = 0; i < mine.size(); ++i) {
        const int member = group.member(rank, static_cast<int>(i / count));
        mine[i] = value_at(rank, i);
        arrivals[i] = value_at(member, (group.index(rank) * count) + (i % count));
        sums[i % count] += value_at(member, i % count);
      }
      const DeviceMemory<float> from(mine);
      const DeviceMemory<float> to(std::vector<float>(mine.size(), -1));
      communicator().all_to_all(from.data(), to.data(), count * sizeof(float), group);
      EXPECT_EQ(to.read(), arrivals) << count;
      communicator().sum(from.data(), count, group);
      std::ranges::copy(sums, mine.begin());
      EXPECT_EQ(from.read(), mine) << count;
    }
  }
}

/// Every way to divide the world, created.
std::vector<detail::Group> created_groups() {
  std::vector<detail::Group> groups;
  for (const int stride : detail::divisors_of(world().size())) {
    for (const int size : detail::divisors_of(world().size() / stride)) {
      if (size > 1 || world().size() == 1) groups.push_back({stride, size});
    }
  }
  for (const auto group : groups) state().create_group(group);
  return groups;
}

TEST(Communicator, UnevenAllToAllPutsEachPartInItsRangeAndNothingElsewhere) {
  const int rank = world().rank();
  for (const auto group : created_groups()) {
    for (int shift = 0; shift < 4; ++shift) {
      const auto count = [&](int from, int to) { return kCounts[(from + (2 * to) + shift) % 4]; };
      std::vector<float> mine;
      std::vector<float> arrivals;
      std::vector<detail::ByteRange> sends(group.size);
      std::vector<detail::ByteRange> receives(group.size);
      // In reverse, and with a gap after each part.
      const auto append = [](std::vector<float>& values, std::size_t length, int from, int to) {
        const detail::ByteRange range{values.size() * sizeof(float), length * sizeof(float)};
        for (std::size_t i = 0; i < length; ++i) values.push_back(value_at(from, i + to));
        values.push_back(-1);
        return range;
      };
      for (int number = group.size - 1; number >= 0; --number) {
        const int peer = group.member(rank, number);
        sends[number] = append(mine, count(rank, peer), rank, peer);
        receives[number] = append(arrivals, count(peer, rank), peer, rank);
      }
      const DeviceMemory<float> from(mine);
      const DeviceMemory<float> to(std::vector<float>(arrivals.size(), -1));
      communicator().all_to_all_v(from.data(), sends, to.data(), receives, group);
      std::ranges::fill(sends, detail::ByteRange());
      std::ranges::fill(receives, detail::ByteRange());
      EXPECT_TRUE(to.read() == arrivals) << shift;
    }
    const std::vector<detail::ByteRange> nothing(group.size);
    communicator().all_to_all_v(nullptr, nothing, nullptr, nothing, group);
  }
}

TEST(Communicator, AllReduceStaysWithinAGroup) {
  const int rank = world().rank();
  for (const auto group : created_groups()) {
    // The last takes two batches on the CPU.
    for (const std::size_t count : {0, 1, 7, 600'001}) {
      std::vector<std::int64_t> mine(count);
      std::iota(mine.begin(), mine.end(), std::int64_t{1} << (40 + rank));
      std::int64_t bits = 0;
      for (int number = 0; number < group.size; ++number)
        bits += std::int64_t{1} << (40 + group.member(rank, number));
      const DeviceMemory<std::int64_t> data(mine);
      communicator().all_reduce(data.data(), count, DType::kInt64, Reduction::kSum, group);
      for (std::size_t i = 0; i < count; ++i) mine[i] = bits + (group.size * static_cast<int>(i));
      EXPECT_TRUE(data.read() == mine) << count;
    }
  }
}

void expect_reduce_scatter(std::size_t count, bool in_place) {
  std::vector<float> mine(count * world().size());
  for (std::size_t i = 0; i < mine.size(); ++i) mine[i] = value_at(world().rank(), i);
  const auto first = count * world().rank();
  auto expected = in_place ? mine : std::vector<float>(mine.size(), -1);
  const DeviceMemory<float> whole(mine);
  const DeviceMemory<float> target(expected);
  for (auto i = first; i < first + count; ++i) {
    expected[i] = 0;
    for (int rank = 0; rank < world().size(); ++rank) expected[i] += value_at(rank, i);
  }
  const auto& result = in_place ? whole : target;
  communicator().reduce_scatter(whole.data(), result.data() + first, count);
  EXPECT_TRUE(result.read() == expected) << count << (in_place ? " in place" : "");
}

TEST(Communicator, ReduceScatterLeavesEachRankTheSumOfItsPart) {
  for (const auto count : kCounts) {
    expect_reduce_scatter(count, false);
    expect_reduce_scatter(count, true);
  }
}

TEST(Communicator, ReduceScatterSpansSeveralWindows) {
  if (world().device_kind() != DeviceKind::kCpu)
    GTEST_SKIP() << "the windows are the CPU back end's";
  expect_reduce_scatter((1 << 23) + 5, true);
}

template <typename T>
void expect_all_reduce(DType type, T unit) {
  const auto ranks = static_cast<T>(world().size());
  const std::pair<Reduction, T> cases[] = {{Reduction::kSum, unit * ranks * (ranks + 1) / 2},
                                           {Reduction::kMax, unit * ranks},
                                           {Reduction::kMin, unit}};
  for (const auto& [reduction, expected] : cases) {
    const DeviceMemory<T> data(std::vector<T>(600'001, unit * static_cast<T>(world().rank() + 1)));
    communicator().all_reduce(data.data(), 600'001, type, reduction);
    EXPECT_TRUE(data.read() == std::vector<T>(600'001, expected));
  }
}

TEST(Communicator, AllReduceKnowsEachTypeAndReduction) {
  expect_all_reduce<std::uint8_t>(DType::kUInt8, 2);
  expect_all_reduce<std::int32_t>(DType::kInt32, 100'000);
  expect_all_reduce<std::int64_t>(DType::kInt64, (std::int64_t{1} << 55) + 1);
  expect_all_reduce<float>(DType::kFloat32, 0.5F);
  expect_all_reduce<double>(DType::kFloat64, 1 + 0x1p-40);
}

TEST(Communicator, BroadcastCopiesFromAnyRoot) {
  for (int root = 0; root < world().size(); ++root) {
    const DeviceMemory<int> data(std::vector<int>(5, world().rank()));
    communicator().broadcast(data.data(), 5 * sizeof(int), root);
    EXPECT_EQ(data.read(), std::vector<int>(5, root));
  }
}

TEST(Event, WaitsForWhatWasQueuedAtItsLatestRecord) {
  std::atomic<int> stage = 0;
  const auto event = backend().make_event();
  EXPECT_TRUE(refuses([&] { event->block({}); }, {"before it was recorded"}));
  for (int round = 1; round <= 3; ++round) {
    backend().call(backend().communication_stream(), [&, round] {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      stage = round;
    });
    event->record(backend().communication_stream());
    event->synchronize();
    EXPECT_EQ(stage, round);
  }
}

TEST(Communicator, SleepsWhileItWaitsForALateRank) {
  if (world().device_kind() != DeviceKind::kCpu || world().size() == 1)
    GTEST_SKIP() << "needs CPU ranks";
  world().barrier();
  const DeviceMemory<float> whole(std::vector<float>(world().size()));
  const auto start = std::clock();
  if (is_last_rank()) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
  communicator().all_gather(whole.data() + world().rank(), whole.data(), 1, DType::kFloat32);
  backend().drain();
  EXPECT_LT(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC,
            0.5);  // spinning would take 1.5
}

TEST(HostChannel, ExchangesTextsAndFlags) {
  auto& host = state().host();
  const auto texts = host.all_gather("texts", std::string(world().rank(), 'x'));
  for (int rank = 0; rank < world().size(); ++rank)
    EXPECT_EQ(texts.at(rank), std::string(rank, 'x'));
  EXPECT_EQ(host.broadcast("text", world().rank() == 0 ? "first" : ""), "first");
  std::vector<std::uint8_t> flags = {0, static_cast<std::uint8_t>(is_last_rank() ? 1 : 0)};
  host.merge_flags("flags", flags);
  EXPECT_THAT(flags, testing::ElementsAre(0, 1));
}

TEST(HostChannel, TellsAllRanksTheFirstDifference) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  const auto last = "rank " + std::to_string(world().size() - 1);
  std::vector<std::string> lines = {"a", is_last_rank() ? "x" : "b", is_last_rank() ? "y" : "c"};
  EXPECT_TRUE(refuses([&] { state().host().require_same("test", lines); },
                      {"rank 0 has b", last + " has x"}));
  lines.assign(is_last_rank() ? 1 : 2, "a");
  EXPECT_TRUE(
      refuses([&] { state().host().require_same("test", lines); }, {last + " has nothing more"}));
}

TEST(World, SpansASubCommunicatorAndLeavesMpiRunning) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world().rank() % 2, 0, &half);
  {
    World inner(half, {.device = DeviceKind::kCpu, .threads = 3});
    EXPECT_EQ(inner.rank(), world().rank() / 2);
    EXPECT_EQ(inner.size(), (world().size() + 1 - world().rank() % 2) / 2);
    EXPECT_EQ(inner.threads(), 3);
    inner.barrier();
  }
  EXPECT_EQ(MPI_Comm_free(&half), MPI_SUCCESS);
}

TEST(World, RefusesBadOptions) {
  EXPECT_TRUE(refuses([] { World(MPI_COMM_WORLD, {.threads = -1}); }, {"threads is -1"}));
  EXPECT_TRUE(refuses([] { World(MPI_COMM_WORLD, {.timeout = std::chrono::seconds(0)}); },
                      {"timeout is 0"}));
  EXPECT_TRUE(refuses([] { World{MPI_COMM_NULL}; }, {"MPI_COMM_NULL"}));
}

TEST(World, TakesItsDeviceFromTheLocalRank) {
  if (!uses_doubles()) GTEST_SKIP() << "needs several GPUs";
  EXPECT_EQ(world().device_index(), world().local_rank());
  EXPECT_TRUE(world().has_fast_bf16());
}

}  // namespace
}  // namespace tandem::test
