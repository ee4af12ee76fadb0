// Ranks in overlapping groups launch in one order, and the checker would see if they did not.
#include "runtime/schedule/launch_order.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <random>
#include <set>

#include "io/divisors.h"
#include "runtime/schedule/rank_model.h"
#include "schedule/recompute_vote.h"

namespace tandem::test {
namespace {

using detail::RecomputeVote;
using testing::AnyOf;
using testing::HasSubstr;
using testing::Optional;

JobModel random_job(std::mt19937& random) {
  const auto below = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
  const auto divisor_of = [&](int number) {
    const auto all = detail::divisors_of(number);
    return all[below(all.size())];
  };
  JobModel job{.ranks = std::array{2, 4, 6, 8, 12}[below(5)]};
  job.shard_size = below(2) == 0 ? job.ranks : divisor_of(job.ranks);
  job.expert_size = divisor_of(job.shard_size);
  job.options = {.weight_buffers = 2 + below(3),
                 .packs = job.shard_size > 1 && below(3) == 0,
                 .replicated = job.shard_size < job.ranks,
                 .overlaps = below(8) > 0,
                 .in_place = below(4) == 0,
                 .single_rank = job.shard_size == 1,
                 .offloads = below(3) == 0,
                 .fp8 = below(3) == 0,
                 .rounds_gradients = below(3) == 0};
  job.options.casts = below(2) == 0 && !job.options.has_compute_shards();
  const detail::Group context{1, divisor_of(job.ranks)};
  const int stride = divisor_of(job.ranks);
  const detail::Group strided{stride, divisor_of(job.ranks / stride)};
  job.units.resize(2 + below(5), {.trained = {{100, 4}, {1000, 2}}});
  for (auto& unit : job.units) {
    if (below(2) == 0) unit.all_to_alls = {context, context};
    if (below(4) == 0) unit.all_to_alls.push_back(strided);
    if (below(3) == 0) continue;
    (below(3) == 0 ? unit.frozen : unit.trained).push_back({2400, 2, /*experts=*/true});
    unit.all_to_alls.insert(unit.all_to_alls.end(), 2, {1, job.expert_size});
  }
  return job;
}

// Each rank has its own reasons to recompute a call or not. Unless `agrees`, it follows them.
std::vector<RankModel> random_training(unsigned seed, bool agrees, JobModel& job) {
  std::mt19937 random(seed);
  job = random_job(random);
  std::vector<RankModel> ranks;
  ranks.reserve(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) ranks.emplace_back(job, rank);
  const auto call = [&](int unit) {
    std::vector<RecomputeVote> votes;
    RecomputeVote all(false, true);
    for (int rank = 0; rank < job.ranks; ++rank)
      all.flags |= votes.emplace_back(random() % 8 == 0, random() % 16 > 0).flags;
    const bool is_joint = agrees && !job.units[unit].all_to_alls.empty();
    for (int rank = 0; rank < job.ranks; ++rank)
      ranks[rank].call(unit, (is_joint ? all : votes[rank]).recomputes(), agrees);
  };
  const auto units = job.units.size() - 1;
  for (int pass = 0; pass < 4; ++pass) {
    for (std::size_t i = 0; i < units; ++i)
      call(static_cast<int>(random() % 4 > 0 ? i : random() % units));
    if (pass % 2 == 0 && random() % 2 == 0) continue;
    std::ranges::for_each(ranks, &RankModel::backward);
    if (pass % 2 == 1) std::ranges::for_each(ranks, &RankModel::step);
  }
  return ranks;
}

std::vector<Launches> launches_of(const std::vector<RankModel>& ranks) {
  std::vector<Launches> all(ranks.size());
  std::ranges::transform(ranks, all.begin(), &RankModel::launches);
  return all;
}

TEST(LaunchOrder, IsOneOnAllRanksWhateverTheirGroupsAndVotes) {
  std::size_t most_groups = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    JobModel job;
    const auto ranks = random_training(seed, true, job);
    ASSERT_EQ(find_order_fault(launches_of(ranks)), std::nullopt) << "seed " << seed;
    const int units = static_cast<int>(job.units.size()) - 1;
    ASSERT_EQ(find_fault(ranks.back().operations(), units, job.options), std::nullopt) << seed;
    std::set<std::vector<int>> groups;
    for (const auto& launch : ranks[0].launches()) groups.insert(launch.members);
    most_groups = std::max(most_groups, groups.size());
  }
  EXPECT_GE(most_groups, 6);
}

TEST(LaunchOrder, BreaksWhenEachRankDecidesAloneToRecompute) {
  int faults = 0;
  for (unsigned seed = 0; seed < 50; ++seed) {
    JobModel job;
    faults += find_order_fault(launches_of(random_training(seed, false, job))) ? 1 : 0;
  }
  EXPECT_GT(faults, 25);
}

// Experts in pairs {0, 1} and {2, 3}, whose weights are gathered in {0, 2} and {1, 3}.
std::vector<Launches> sparse_step(const std::function<bool(int)>& recomputes) {
  const UnitModel block{.trained = {{100, 4}, {400, 4, /*experts=*/true}},
                        .all_to_alls = {{1, 2}, {1, 2}}};
  const JobModel job{.ranks = 4, .expert_size = 2, .units = {block, block, block, {}}};
  std::vector<RankModel> ranks;
  for (int rank = 0; rank < job.ranks; ++rank) {
    auto& model = ranks.emplace_back(job, rank);
    for (int unit = 0; unit < 3; ++unit) model.call(unit, unit == 1 && recomputes(rank));
    model.backward();
    model.step();
  }
  return launches_of(ranks);
}

std::vector<Launches> sparse_step() {
  return sparse_step([](int) { return true; });
}

TEST(LaunchOrder, SeesOneRankOrOneGroupThatRecomputesAlone) {
  EXPECT_EQ(find_order_fault(sparse_step()), std::nullopt);
  EXPECT_THAT(find_order_fault(sparse_step([](int rank) { return rank == 3; })),
              Optional(HasSubstr("deadlock")));
  EXPECT_THAT(find_order_fault(sparse_step([](int rank) { return rank >= 2; })),
              Optional(HasSubstr("another order")));
}

TEST(LaunchOrder, SeesAnyLaunchThatOneRankLeavesOutOrSwapsWithTheNext) {
  const auto ranks = sparse_step();
  const auto is_stuck = Optional(AnyOf(HasSubstr("deadlock"), HasSubstr(" meets rank ")));
  for (std::ptrdiff_t i = 0; i < std::ssize(ranks[1]); ++i) {
    auto fewer = ranks;
    fewer[1].erase(fewer[1].begin() + i);
    EXPECT_THAT(find_order_fault(fewer), is_stuck) << i;
    if (i == 0 || ranks[1][i - 1] == ranks[1][i]) continue;
    auto swapped = ranks;
    std::swap(swapped[1][i - 1], swapped[1][i]);
    // With different partners in the two, the rank gets through, but out of order.
    EXPECT_THAT(find_order_fault(swapped), AnyOf(is_stuck, Optional(HasSubstr("another order"))))
        << i;
  }
}

TEST(LaunchOrder, SeesACycleThatNoPairOfRanksShows) {
  const auto in = [](std::vector<int> members) {
    return Launch{"a sum", 0, std::move(members), 1};
  };
  std::vector<Launches> ranks = {{in({0, 1}), in({0, 2})},
                                 {in({1, 3}), in({0, 1})},
                                 {in({0, 2}), in({2, 3})},
                                 {in({2, 3}), in({1, 3})}};
  EXPECT_THAT(find_order_fault(ranks), Optional(HasSubstr("deadlock")));
  for (const int rank : {1, 2}) std::ranges::reverse(ranks[rank]);
  EXPECT_EQ(find_order_fault(ranks), std::nullopt);
}

TEST(LaunchOrder, SeesAllToAllsOnAStreamOfTheirOwn) {
  auto ranks = sparse_step();
  for (auto& launches : ranks) {
    for (auto& launch : launches) launch.stream += launch.call == RankModel::kAllToAll ? 1 : 0;
  }
  EXPECT_THAT(find_order_fault(ranks), Optional(HasSubstr("on a second stream")));
}

TEST(LaunchOrder, SeesExpertsThatAreGatheredInTheWrongGroup) {
  auto ranks = sparse_step();
  std::ranges::find(ranks[0], std::vector{0, 2}, &Launch::members)->members = {0, 1};
  EXPECT_THAT(find_order_fault(ranks), Optional(HasSubstr("deadlock")));
}

}  // namespace
}  // namespace tandem::test
