#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

// Which rank orthogonalises which of Muon's matrices, and when. The optimizer and the planner both
// follow it.
namespace tandem::detail {

/// A parameter that consists of matrices, and how a shard group holds it.
struct MatrixWeight {
  std::int64_t elements() const {
    return stacked * std::reduce(row_counts.begin(), row_counts.end()) * columns;
  }

  /// How many times `row_counts` repeats: the number of all experts, or 1.
  std::int64_t stacked = 1;
  std::vector<std::int64_t> row_counts;
  std::int64_t columns = 0;
  /// Where it starts in its segment of the layout, and that segment's elements per rank.
  std::int64_t offset = 0;
  std::int64_t part = 0;
  /// Among how many consecutive ranks its experts are shared out.
  int expert_size = 1;
};

struct Matrix {
  std::int64_t elements() const { return rows * columns; }
  bool has_shape_of(const Matrix& other) const {
    return rows == other.rows && columns == other.columns;
  }

  /// The index of its weight, and its first element in the whole of that.
  int weight = 0;
  std::int64_t begin = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// A rank of the world.
  int owner = 0;
};

/// Elements [begin, begin + count) of a weight, and the number in a shard group of their holder.
struct HeldPart {
  int holder;
  std::int64_t begin;
  std::int64_t count;
};

/// The most that any one rank has of each thing in a round.
struct RoundLoad {
  /// Of the products of one Newton-Schulz iteration.
  double iteration_flops = 0;
  /// The elements of the matrices that it owns, and of their Gram matrices.
  std::int64_t elements = 0;
  std::int64_t gram_elements = 0;
  /// The shapes among those. Each is one batch of products.
  int batches = 0;
  /// The bf16 elements that it sends or receives on the way to the owners, and on the way back.
  std::int64_t traffic_out = 0;
  std::int64_t traffic_back = 0;
  /// Its temporary memory on a GPU, and on the CPU, which multiplies fp32 copies.
  std::int64_t bytes = 0;
  std::int64_t cpu_bytes = 0;
};

/// In a round, matrices go to their owners in one all-to-all, and the results come back in another.
/// An owner takes a matrix from its own shard group, and returns it to all replicas.
///
/// The ranks wait for each other in every round, so each round is balanced by itself. As far as
/// that allows, a matrix goes to the rank that holds most of it.
class MatrixOwners {
 public:
  /// `shard_size` divides `ranks`, and is not 0. `round_elements` is as in `MuonOptions`.
  MatrixOwners(std::vector<MatrixWeight> weights, int ranks, int shard_size,
               std::int64_t round_elements = 0);

  int ranks() const { return ranks_; }
  int shard_size() const { return shard_size_; }
  /// Each round's matrices. Those of one shape are neighbours.
  const std::vector<std::vector<Matrix>>& rounds() const { return rounds_; }
  /// In the order of their elements.
  std::vector<HeldPart> parts_of(const Matrix& matrix) const;
  /// Whether the part needs no all-to-all, since only the matrix's owner holds it.
  bool stays(const Matrix& matrix, const HeldPart& part) const {
    return shard_size_ == ranks_ && part.holder == matrix.owner;
  }
  /// The rank from which the matrix's owner takes the part.
  int source_of(const Matrix& matrix, const HeldPart& part) const {
    return (matrix.owner / shard_size_ * shard_size_) + part.holder;
  }
  /// One for each round.
  std::vector<RoundLoad> loads() const;

 private:
  /// Each with the holder of its largest part as its owner.
  std::vector<Matrix> list_matrices() const;

  std::vector<MatrixWeight> weights_;
  int ranks_;
  int shard_size_;
  std::vector<std::vector<Matrix>> rounds_;
};

/// Of the three products of one Newton-Schulz iteration.
double iteration_flops(const Matrix& matrix);

}  // namespace tandem::detail
