#include "schedule/matrix_owners.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <ctime>
#include <numeric>
#include <tuple>

#include "schedule/layout.h"

namespace tandem::detail {
namespace {

struct MatrixModel {
  std::vector<MatrixWeight> weights;
  std::vector<Layout::Slot> slots;
};

/// `layers` units of the weights in `block`, of which the stacked ones are experts.
MatrixModel laid_out(std::vector<MatrixWeight> block, int layers, int shard_size,
                     int expert_size = 1) {
  std::vector<Layout::Request> requests;
  requests.reserve(block.size());
  for (const auto& each : block) requests.push_back({each.elements(), 2, each.stacked > 1});
  const Layout layout(requests, 0, shard_size, expert_size);
  MatrixModel model;
  for (std::size_t i = 0; i < layers * block.size(); ++i) {
    const auto& slot = model.slots.emplace_back(layout.slots[i % block.size()]);
    auto& weight = model.weights.emplace_back(block[i % block.size()]);
    weight.offset = slot.offset;
    weight.part = slot.part;
    weight.expert_size = slot.expert_size;
  }
  return model;
}

MatrixModel llama_8b_matrices(int shard_size) {
  return laid_out({{1, {4096, 1024, 1024}, 4096},
                   {1, {4096}, 4096},
                   {1, {14336, 14336}, 4096},
                   {1, {4096}, 14336}},
                  32, shard_size);
}

MatrixModel qwen_30b_matrices(int shard_size, int expert_size) {
  return laid_out({{1, {4096, 512, 512}, 2048},
                   {1, {2048}, 4096},
                   {1, {128}, 2048},
                   {128, {768, 768}, 2048},
                   {128, {2048}, 768}},
                  48, shard_size, expert_size);
}

/// The time of the rounds' busiest ranks over that of perfectly even work.
double imbalance(const MatrixOwners& owners) {
  double total = 0;
  double waited = 0;
  for (const auto& round : owners.rounds()) {
    std::vector<double> flops(owners.ranks());
    for (const auto& matrix : round) flops.at(matrix.owner) += iteration_flops(matrix);
    total += std::reduce(flops.begin(), flops.end());
    waited += std::ranges::max(flops);
  }
  return waited * owners.ranks() / total;
}

TEST(MatrixOwners, EachMatrixHasOneOwnerAndItsPartsAreWhereTheLayoutPutsThem) {
  const std::vector<MatrixWeight> block = {
      {1, {20, 5, 5}, 17}, {12, {7, 7}, 11}, {1, {70}, 9}, {12, {11}, 7}};
  for (const auto& [ranks, shard_size, expert_size] :
       {std::tuple(1, 1, 1), {5, 5, 1}, {6, 6, 2}, {12, 4, 4}, {24, 12, 3}, {64, 64, 1}}) {
    const auto model = laid_out(block, 3, shard_size, expert_size);
    const MatrixOwners owners(model.weights, ranks, shard_size, 1);
    std::vector<std::vector<int>> visits;
    visits.reserve(model.weights.size());
    for (const auto& weight : model.weights) visits.emplace_back(weight.elements());
    for (const auto& round : owners.rounds()) {
      for (const auto& matrix : round) {
        EXPECT_TRUE(matrix.owner >= 0 && matrix.owner < ranks);
        for (const auto& [holder, begin, count] : owners.parts_of(matrix)) {
          const auto held = model.slots[matrix.weight].range_of(holder);
          EXPECT_TRUE(held.begin <= begin && begin + count <= held.end);
          for (auto i = begin; i < begin + count; ++i) ++visits[matrix.weight].at(i);
        }
      }
    }
    EXPECT_THAT(visits, testing::Each(testing::Each(1)));
  }
}

TEST(MatrixOwners, EveryRoundIsBalancedAlsoOverReplicas) {
  EXPECT_LT(imbalance({llama_8b_matrices(8).weights, 8, 8}), 1.12);
  EXPECT_LT(imbalance({llama_8b_matrices(8).weights, 32, 8}), 1.12);
  EXPECT_LT(imbalance({qwen_30b_matrices(8, 1).weights, 8, 8}), 1.03);
  EXPECT_LT(imbalance({qwen_30b_matrices(8, 8).weights, 8, 8}), 1.03);
  EXPECT_LT(imbalance({qwen_30b_matrices(32, 8).weights, 64, 32}), 1.03);
}

TEST(MatrixOwners, MostExpertsStayWithTheirHolders) {
  for (const int expert_size : {1, 8}) {
    const MatrixOwners owners(qwen_30b_matrices(8, expert_size).weights, 8, 8);
    std::int64_t owned = 0;
    std::int64_t traffic = 0;
    for (const auto& load : owners.loads()) {
      owned += load.elements;
      traffic += load.traffic_out;
    }
    EXPECT_LT(traffic, owned / 4) << expert_size;
  }
}

TEST(MatrixOwners, RoundsBoundTheMemoryWhateverTheReplicas) {
  for (const int ranks : {8, 64, 1024}) {
    for (const auto& model : {llama_8b_matrices(8), qwen_30b_matrices(8, 8)}) {
      for (const auto& load : MatrixOwners(model.weights, ranks, 8).loads())
        EXPECT_LT(load.bytes, std::int64_t{12} << 27) << ranks;
    }
  }
}

TEST(MatrixOwners, LoadsCountWhatTheBusiestRankDoes) {
  // Rank 0 holds two thirds of the one matrix.
  const auto loads = MatrixOwners({{1, {4}, 24, 0, 64}}, 4, 2).loads();
  ASSERT_EQ(loads.size(), 1);
  EXPECT_EQ(loads[0].iteration_flops, (2 * (2 * 4 * 4 * 24)) + (2 * 4 * 4 * 4));
  EXPECT_EQ(loads[0].elements, 96);
  EXPECT_EQ(loads[0].gram_elements, 16);
  EXPECT_EQ(loads[0].batches, 1);
  EXPECT_EQ(loads[0].traffic_out, 32);
  EXPECT_EQ(loads[0].traffic_back, 32 + 96);
}

TEST(MatrixOwners, EighteenThousandMatricesOnAThousandRanksTakeLittleTime) {
  const auto model = qwen_30b_matrices(1024, 8);
  const auto start = std::clock();
  const MatrixOwners owners(model.weights, 1024, 1024);
  const auto loads = owners.loads();
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 4);
  EXPECT_LT(imbalance(owners), 1.3);
}

}  // namespace
}  // namespace tandem::detail
