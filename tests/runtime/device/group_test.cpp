#include "tandem/group.h"

#include <torch/csrc/autograd/autograd.h>

#include <numeric>

#include "device/all_to_all.h"
#include "support/errors.h"
#include "support/exchanges.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

/// None, one or two, and none at all from rank 1.
std::int64_t rows_between(int from, int to) { return from == 1 ? 0 : (from + (2 * to) + 1) % 3; }

Tensor part_between(int from, int to, std::int64_t rows) {
  return torch::arange(rows * 6, torch::kFloat).view({rows, 2, 3}) + (100 * from) + (20 * to);
}

struct UnevenParts {
  explicit UnevenParts(const ProcessGroup& group) {
    const int rank = world().rank();
    Tensors sent_parts;
    Tensors received_parts;
    for (int number = 0; number < group.size(); ++number) {
      const int peer = group.member(number);
      sent_parts.push_back(
          part_between(rank, peer, send_rows.emplace_back(rows_between(rank, peer))));
      received_parts.push_back(
          part_between(peer, rank, receive_rows.emplace_back(rows_between(peer, rank))));
    }
    sent = torch::cat(sent_parts);
    received = torch::cat(received_parts);
  }

  std::vector<std::int64_t> send_rows;
  std::vector<std::int64_t> receive_rows;
  Tensor sent;
  Tensor received;
};

TEST(ProcessGroups, HaveMembersThatLieAStrideApart) {
  for (const auto& group : all_groups()) {
    EXPECT_EQ(group.member(group.rank()), world().rank());
    const auto ranks = all_gather(group, torch::tensor(world().rank()));
    ASSERT_EQ(ranks.sizes(), at::IntArrayRef({group.size()}));
    for (int number = 0; number < group.size(); ++number) {
      EXPECT_EQ(ranks[number].item<int>(), group.member(number));
      EXPECT_EQ(group.member(number), group.member(0) + (number * group.stride()));
    }
    EXPECT_EQ(group, ProcessGroup(world(), group.size(), group.stride()));
    EXPECT_EQ(group == ProcessGroup(world(), 1), group.size() == 1 && group.stride() == 1);
    EXPECT_TRUE(refuses([&] { group.member(group.size()); }, {"no member"}));
  }
}

TEST(ProcessGroups, RefuseASizeThatDoesNotDivideWithTheSizesThatWould) {
  const int ranks = world().size();
  const std::string sizes[] = {"", "use 1", "use 1 or 2", "use 1 or 3", "use 1, 2 or 4"};
  const auto remedy = ranks <= 4 ? sizes[ranks] : "use 1";
  for (const int bad : {0, -1, ranks + 1}) {
    EXPECT_TRUE(refuses([&] { ProcessGroup(world(), bad); }, {"size", remedy}));
    EXPECT_TRUE(refuses([&] { ProcessGroup(world(), 1, bad); }, {"stride", remedy}));
  }
  if (ranks == 1) return;
  EXPECT_TRUE(refuses([&] { ProcessGroup(world(), ranks, ranks); }, {"times stride", "use 1"}));
  EXPECT_TRUE(refuses([&] { ProcessGroup(world(), is_last_rank() ? 1 : ranks); },
                      {"the ranks differ", "size 1"}));
}

TEST(ProcessGroups, ReduceWithinEachGroupWhateverTheOthersPass) {
  for (const auto& group : all_groups()) {
    // The first group has no elements at all.
    const std::int64_t length = group.size() < world().size() ? 3 * group.member(0) : 3;
    const auto of = [&](int rank) { return torch::arange(length, torch::kFloat) - (rank * rank); };
    Tensors members;
    for (int number = 0; number < group.size(); ++number)
      members.push_back(of(group.member(number)));
    const auto all = torch::stack(members);
    EXPECT_TRUE(all_gather(group, of(world().rank())).equal(all));
    const std::pair<ReduceOp, Tensor> cases[] = {{ReduceOp::kSum, all.sum(0)},
                                                 {ReduceOp::kMean, all.sum(0) / group.size()},
                                                 {ReduceOp::kMax, members.front()},
                                                 {ReduceOp::kMin, members.back()}};
    for (const auto& [op, expected] : cases) {
      const auto own = of(world().rank());
      all_reduce(group, own, op);
      EXPECT_TRUE(own.equal(expected)) << own;
    }
  }
}

TEST(AllToAll, SendsEqualPartsOfATensorWithAnyStrides) {
  for (const auto& group : all_groups()) {
    Tensors sent;
    Tensors received;
    for (int number = 0; number < group.size(); ++number) {
      sent.push_back(part_between(world().rank(), group.member(number), 2));
      received.push_back(part_between(group.member(number), world().rank(), 2));
    }
    for (const auto dtype : {torch::kFloat, torch::kHalf, torch::kLong}) {
      const auto result = all_to_all(group, torch::cat(sent).to(dtype).transpose(1, 2));
      EXPECT_TRUE(result.equal(torch::cat(received).to(dtype).transpose(1, 2)));
    }
  }
}

TEST(AllToAll, SendsUnevenAndEmptyPartsAndTellsWhatArrived) {
  for (const auto& group : all_groups()) {
    const UnevenParts parts(group);
    const auto [result, receive_rows] = all_to_all(group, parts.sent, parts.send_rows);
    EXPECT_TRUE(result.equal(parts.received));
    EXPECT_EQ(receive_rows, parts.receive_rows);
    EXPECT_TRUE(all_to_all(group, result, receive_rows).tensor.equal(parts.sent));
    EXPECT_THAT(all_to_all(group, torch::ones({0, 5})).sizes(), ElementsAre(0, 5));
  }
}

TEST(AllToAll, ReturnsEachRowsGradientToItsSenderUnscaled) {
  for (const auto& group : all_groups()) {
    const UnevenParts parts(group);
    const auto x = parts.sent.to(device(world()), torch::kDouble).requires_grad_();
    const auto checked = all_to_all(group, x, parts.send_rows).tensor;
    const auto unchecked = detail::unchecked_all_to_all(group, "a test's rows", x, parts.send_rows,
                                                        parts.receive_rows);
    for (const auto& y : {checked, unchecked}) {
      const auto first = torch::autograd::grad({y.pow(3).sum()}, {x}, {}, true, true)[0];
      EXPECT_TRUE(first.equal(3 * x * x));
      EXPECT_TRUE(torch::autograd::grad({first.sum()}, {x})[0].equal(6 * x));
    }
  }
}

TEST(AllToAll, RefusesOnAllRanksWhatOneRankGotWrong) {
  const ProcessGroup group(world(), world().size());
  const std::int64_t size = group.size();
  const std::vector<std::int64_t> ones(size, 1);
  const auto good = torch::ones({size, 2});
  const auto with = [&](const Tensor& tensor, const std::vector<std::int64_t>& rows) {
    return [=] { all_to_all(group, is_last_rank() ? tensor : good, is_last_rank() ? rows : ones); };
  };
  EXPECT_TRUE(refuses(with({}, ones), {"[all_to_all]", "undefined"}));
  EXPECT_TRUE(refuses(with(torch::ones({}), ones), {"a scalar"}));
  EXPECT_TRUE(refuses(with(good, {}), {"a count for each"}));
  EXPECT_TRUE(refuses(with(torch::ones({size + 1, 2}), ones), {"sum to the tensor's"}));
  if (size == 1) return;
  auto negative = ones;
  negative[0] = -1;
  negative[1] = 3;
  const auto last = detail::concat("rank ", size - 1);
  EXPECT_TRUE(refuses(with(good, negative), {last, "from 0 up"}));
  EXPECT_TRUE(refuses(with(torch::ones({size, 3}), ones), {last + " has", "shape [3]"}));
  EXPECT_TRUE(refuses(with(good.to(torch::kInt), ones), {last + " has a Int"}));
  EXPECT_TRUE(refuses(with(good.clone().requires_grad_(), ones), {last + " has a gradient"}));
  EXPECT_TRUE(refuses([&] { all_to_all(group, torch::ones({size + 1})); },
                      {detail::concat("use ", size, " or ", 2 * size)}));
  EXPECT_TRUE(refuses([&] { all_to_all(group, torch::ones({is_last_rank() ? 0 : size})); },
                      {last + " has", "shape [0]"}));
  EXPECT_TRUE(all_to_all(group, good).equal(good));
}

TEST(ProcessGroups, RefuseMembersWithOtherShapesAlsoInTheOtherGroups) {
  for (const auto& group : all_groups()) {
    if (group.size() == 1) continue;
    const auto tensor = torch::ones({is_last_rank() ? 3 : 2});
    EXPECT_TRUE(refuses([&] { all_reduce(group, tensor); }, {"the ranks differ", "[3]"}));
    EXPECT_TRUE(refuses([&] { all_gather(group, tensor); }, {"the ranks differ", "[3]"}));
  }
}

TEST(AllToAll, OfBytesMaySendOneRangeToAllAndLeavesTheGaps) {
  const int ranks = world().size();
  const auto on_device = torch::dtype(torch::kShort).device(device(world()));
  const auto from = torch::arange(4, on_device) + (10 * world().rank());
  const auto to = torch::full({ranks, 3}, -1, on_device);
  const std::vector<detail::ByteRange> sends(ranks, {2, 4});
  std::vector<detail::ByteRange> receives(ranks);
  for (std::size_t rank = 0; rank < receives.size(); ++rank) receives[rank] = {6 * rank, 4};
  detail::all_to_all_bytes(*world().state(), "a test's bytes", from, sends, to, receives);
  const auto host = detail::copy_to_host(*world().state(), "a test's copy", to.t());
  EXPECT_TRUE(host.is_cpu() && host.is_contiguous());
  const auto tens = torch::arange(ranks, torch::kShort) * 10;
  EXPECT_TRUE(host.equal(torch::stack({tens + 1, tens + 2, torch::full_like(tens, -1)})));
  receives.back().offset += 4;
  EXPECT_TRUE(refuses(
      [&] { detail::all_to_all_bytes(*world().state(), "too far", from, sends, to, receives); },
      {"[too far]", "do not lie within"}));
}

}  // namespace
}  // namespace tandem::test
