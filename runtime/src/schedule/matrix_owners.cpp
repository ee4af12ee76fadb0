#include "schedule/matrix_owners.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <queue>
#include <span>
#include <tuple>
#include <utility>

#include "schedule/layout.h"

namespace tandem::detail {
namespace {

std::int64_t gram_elements(const Matrix& matrix) {
  const auto side = std::min(matrix.rows, matrix.columns);
  return side * side;
}

// An iteration's products, and its share of the passes over memory, in flops of the same duration.
std::int64_t matrix_cost(const Matrix& matrix) {
  constexpr std::int64_t kPerElement = 2400;
  return static_cast<std::int64_t>(iteration_flops(matrix)) + (kPerElement * matrix.elements());
}

std::int64_t count_rounds(const std::vector<Matrix>& matrices, int ranks, int shard_size,
                          std::int64_t round_elements) {
  std::int64_t total = 0;
  std::int64_t largest = 1;
  for (const auto& matrix : matrices) {
    total += matrix.elements();
    largest = std::max(largest, matrix.elements());
  }
  // A round can be balanced only if it has room for several matrices on each rank.
  if (round_elements == 0) {
    round_elements =
        std::clamp<std::int64_t>(std::max(total / ranks / 4, 4 * largest), 1 << 24, 1 << 27);
  }
  round_elements = std::clamp(round_elements, largest, std::max(largest, total));
  // A holder gets results from all replicas, and has room for four times what it owns.
  const auto per_round = round_elements * std::min(ranks, 4 * shard_size);
  return round_up(total, per_round) / per_round;
}

/// Calls `visit` with each run of neighbours that are `alike`.
template <typename Element, typename Alike, typename Visit>
void for_each_run(std::span<Element> all, const Alike& alike, const Visit& visit) {
  while (!all.empty()) {
    const auto end =
        std::ranges::find_if(all, [&](const Element& each) { return !alike(each, all.front()); });
    const auto length = static_cast<std::size_t>(end - all.begin());
    visit(all.first(length));
    all = all.subspan(length);
  }
}

// Every round gets an even share of each shape and of each holder's matrices, so that all links are
// busy in it. Neighbours stay together, since they are copied at once.
std::vector<std::vector<Matrix>> deal_into_rounds(std::vector<Matrix> matrices, std::size_t count) {
  std::ranges::stable_sort(matrices, {}, [](const Matrix& each) {
    return std::tuple(-matrix_cost(each), each.rows, each.columns, each.owner);
  });
  std::vector<std::vector<Matrix>> rounds(count);
  std::size_t next = 0;
  const auto alike = [](const Matrix& a, const Matrix& b) {
    return a.has_shape_of(b) && a.owner == b.owner;
  };
  for_each_run(std::span(matrices), alike, [&](std::span<Matrix> run) {
    for (std::size_t turn = 0, dealt = 0; dealt < run.size(); ++turn) {
      const auto share = run.subspan(dealt, (run.size() - turn + count - 1) / count);
      auto& round = rounds[(next + turn) % count];
      round.insert(round.end(), share.begin(), share.end());
      dealt += share.size();
    }
    next = (next + run.size()) % count;
  });
  return rounds;
}

/// Loads with their ranks, the least on top.
using LeastLoaded = std::priority_queue<std::pair<std::int64_t, int>,
                                        std::vector<std::pair<std::int64_t, int>>, std::greater<>>;

LeastLoaded by_load(const std::vector<std::int64_t>& loads) {
  std::vector<std::pair<std::int64_t, int>> all;
  all.reserve(loads.size());
  for (int rank = 0; rank < std::ssize(loads); ++rank) all.emplace_back(loads[rank], rank);
  return LeastLoaded(std::greater<>(), std::move(all));
}

/// Adds `cost` to the least load. Returns what that was, and its rank.
std::pair<std::int64_t, int> add_to_least(LeastLoaded& ranks, std::int64_t cost) {
  const auto least = ranks.top();
  ranks.pop();
  ranks.emplace(least.first + cost, least.second);
  return least;
}

// For matrices of one cost, whose `owner` is their main holder so far. The loads become those that
// giving each to the least loaded rank would leave, but as many as can stay with their holders do.
void choose_owners(std::span<Matrix> matrices, int shard_size, std::vector<std::int64_t>& loads) {
  const auto cost = matrix_cost(matrices.front());
  // Ranks below `level` get another matrix, and so do `spare` of those that are at it.
  std::int64_t level = -1;
  std::int64_t spare = 0;
  auto trial = by_load(loads);
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const auto load = add_to_least(trial, cost).first;
    spare = load == level ? spare + 1 : 1;
    level = load;
  }

  std::vector<Matrix*> leaving;
  for (auto& matrix : matrices) {
    for (int replica = matrix.owner; replica < std::ssize(loads); replica += shard_size) {
      if (loads[replica] < loads[matrix.owner]) matrix.owner = replica;
    }
    auto& load = loads[matrix.owner];
    if (load < level || (load == level && spare-- > 0)) {
      load += cost;
    } else {
      leaving.push_back(&matrix);
    }
  }
  auto ranks = by_load(loads);
  for (auto* matrix : leaving) {
    matrix->owner = add_to_least(ranks, cost).second;
    loads[matrix->owner] += cost;
  }
}

/// One rank's part in a round, in elements.
struct RoundShare {
  RoundLoad load;
  /// Its latest batch. `load` has the most bytes that any batch takes, beside its matrices.
  const Matrix* last = nullptr;
  std::int64_t batch_size = 0;
  /// Of its own matrices: what goes through the all-to-all, and what of that it holds itself.
  std::int64_t staged = 0;
  std::int64_t to_itself = 0;
  /// To the owners in its shard group.
  std::int64_t sent = 0;

  void own(const Matrix& matrix) {
    if (last == nullptr || !last->has_shape_of(matrix)) {
      ++load.batches;
      batch_size = 0;
    }
    last = &matrix;
    ++batch_size;
    const auto iterates = 2 * (matrix.elements() + (2 * gram_elements(matrix)));
    const auto widened = 4 * ((3 * matrix.elements()) + gram_elements(matrix));
    load.bytes = std::max(load.bytes, batch_size * iterates);
    load.cpu_bytes = std::max(load.cpu_bytes, batch_size * (iterates + widened));
    load.iteration_flops += iteration_flops(matrix);
    load.elements += matrix.elements();
    load.gram_elements += gram_elements(matrix);
  }
};

}  // namespace

double iteration_flops(const Matrix& matrix) {
  const auto side = static_cast<double>(std::min(matrix.rows, matrix.columns));
  return side * static_cast<double>((4 * matrix.elements()) + (2 * gram_elements(matrix)));
}

MatrixOwners::MatrixOwners(std::vector<MatrixWeight> weights, int ranks, int shard_size,
                           std::int64_t round_elements)
    : weights_(std::move(weights)), ranks_(ranks), shard_size_(shard_size) {
  auto matrices = list_matrices();
  const auto count = count_rounds(matrices, ranks, shard_size, round_elements);
  rounds_ = deal_into_rounds(std::move(matrices), count);
  const auto same_cost = [](const Matrix& a, const Matrix& b) {
    return matrix_cost(a) == matrix_cost(b);
  };
  for (auto& round : rounds_) {
    std::vector<std::int64_t> loads(ranks);
    for_each_run(std::span(round), same_cost,
                 [&](std::span<Matrix> run) { choose_owners(run, shard_size, loads); });
  }
}

std::vector<Matrix> MatrixOwners::list_matrices() const {
  std::vector<Matrix> matrices;
  for (int index = 0; index < std::ssize(weights_); ++index) {
    const auto& weight = weights_[index];
    std::int64_t begin = 0;
    for (std::int64_t member = 0; member < weight.stacked; ++member) {
      for (const auto rows : weight.row_counts) {
        Matrix matrix{.weight = index, .begin = begin, .rows = rows, .columns = weight.columns};
        if (matrix.elements() == 0) continue;
        begin += matrix.elements();
        matrix.owner = std::ranges::max(parts_of(matrix), {}, &HeldPart::count).holder;
        matrices.push_back(matrix);
      }
    }
  }
  return matrices;
}

// The inverse of `Layout::Slot::range_of`. No matrix lies in the experts of two ranks.
std::vector<HeldPart> MatrixOwners::parts_of(const Matrix& matrix) const {
  const auto& weight = weights_[matrix.weight];
  const auto shared_out = weight.elements() / weight.expert_size;
  const auto member = matrix.begin / shared_out;
  const auto end = matrix.begin + matrix.elements();
  std::vector<HeldPart> parts;
  for (auto begin = matrix.begin; begin < end; begin += parts.back().count) {
    const auto place = weight.offset + begin - (member * shared_out);
    parts.push_back({static_cast<int>((place / weight.part * weight.expert_size) + member), begin,
                     std::min(end - begin, weight.part - (place % weight.part))});
  }
  return parts;
}

std::vector<RoundLoad> MatrixOwners::loads() const {
  const int replicas = ranks_ / shard_size_;
  std::vector<RoundLoad> loads;
  for (const auto& round : rounds_) {
    std::vector<RoundShare> shares(ranks_);
    std::vector<std::int64_t> held(shard_size_);
    for (const auto& matrix : round) {
      auto& owner = shares[matrix.owner];
      owner.own(matrix);
      for (const auto& part : parts_of(matrix)) {
        if (stays(matrix, part)) continue;
        const int source = source_of(matrix, part);
        held[part.holder] += part.count;
        owner.staged += part.count;
        (source == matrix.owner ? owner.to_itself : shares[source].sent) += part.count;
      }
    }

    auto& most = loads.emplace_back();
    for (int rank = 0; rank < ranks_; ++rank) {
      const auto& own = shares[rank];
      const auto returned = held[rank % shard_size_];
      most.iteration_flops = std::max(most.iteration_flops, own.load.iteration_flops);
      most.elements = std::max(most.elements, own.load.elements);
      most.gram_elements = std::max(most.gram_elements, own.load.gram_elements);
      most.batches = std::max(most.batches, own.load.batches);
      most.traffic_out = std::max({most.traffic_out, own.sent, own.staged - own.to_itself});
      most.traffic_back =
          std::max(most.traffic_back, std::max(returned, own.staged * replicas) - own.to_itself);
      const auto peak = [&](std::int64_t of_batch) {
        return (2 * own.load.elements) + std::max(of_batch, 2 * (own.staged + returned));
      };
      most.bytes = std::max(most.bytes, peak(own.load.bytes));
      most.cpu_bytes = std::max(most.cpu_bytes, peak(own.load.cpu_bytes));
    }
  }
  return loads;
}

}  // namespace tandem::detail
