#pragma once

#include <cstdint>
#include <random>

#include "support/twins.h"

// Models and passes that follow from a seed.
namespace tandem::test {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937_64 random_;
};

/// What a model has beyond dense layers.
struct ModelKind {
  /// Layers of `nn::Experts`, with a multiple of the ranks as their number of experts.
  bool has_experts = false;
  /// Above 1, it has layers of attention, and this many consecutive ranks share each sequence.
  int context_size = 1;
  /// A unit with a matrix that is not frozen for good.
  bool has_matrix = false;
};

void build_at_random(Net& net, std::uint64_t seed, const ModelKind& kind);
void freeze_at_random(Net& net, Dice dice);
/// Calls layers in any order, and then backward once or twice. The plain model gets whole
/// sequences, and counts the loss of the rank's part.
void random_pass(const Pass& pass, std::uint64_t seed, const ModelKind& kind);

}  // namespace tandem::test
