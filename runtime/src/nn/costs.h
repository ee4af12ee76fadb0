#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cost/tape.h"

// What each operation costs, stated once: the tensors that it makes and saves, and its kernels'
// FLOPs, bytes and launches. A change to an operation's code goes with a change here; the tests
// compare the two on the CPU's allocator. Symbols have a row for each token.
namespace tandem::detail::cost {

/// A matrix of [outputs, inputs], and a bias unless that is undefined.
struct Affine {
  Symbol weight;
  Symbol bias;
  /// A LoRA adapter of [rank, inputs] and [outputs, rank], unless they are undefined.
  Symbol lora_a;
  Symbol lora_b;
};

/// One matrix product. cuBLAS clears a workspace before most.
inline Work product_kernel(double flops) { return {.flops = flops, .launches = 2}; }

/// One between an adapter's `rank` columns and `columns`, for the rows of `like`. Its time is that
/// of moving the wide side.
inline Work thin_product(const Symbol& like, double columns, double rank) {
  return product_kernel(2 * like.rows * columns * rank) +
         Work{.traffic = like.rows * columns * like.width};
}

/// As `nn::HeadOptions`, with the number of key heads.
struct HeadShape {
  std::int64_t key_heads;
  std::int64_t size;
  Symbol query_gain;
  Symbol key_gain;
  double gain_offset = 0;
};

struct AttentionShape {
  std::int64_t length;
  std::int64_t head_size;
  /// 0 for none.
  std::int64_t window = 0;
  bool causal = true;
};

/// tandem::nn::attention. The heads of a token lie side by side, in the result too.
Symbol attention(const Symbol& query, const Symbol& key, const Symbol& value,
                 const AttentionShape& shape);
/// The same on a rank's part of sequences of `shape.length`, which `Job::context_size` ranks split.
Symbol split_attention(const Symbol& query, const Symbol& key, const Symbol& value,
                       const AttentionShape& shape);

/// libtorch's own operations.
struct LibtorchCosts {
  static Symbol embedding(const Symbol& weight, const Symbol& ids, std::int64_t padding_idx);
  static Symbol linear(const Symbol& x, const Affine& layer);
  static Symbol rms_norm(const Symbol& x, const Symbol& gain, double gain_offset);
  static Symbol layer_norm(const Symbol& x, const Affine& gain_and_bias);
  static Symbol add(const Symbol& a, const Symbol& b);
  /// `b` may be broadcast.
  static Symbol multiply(const Symbol& a, const Symbol& b);
  /// By a number.
  static Symbol scale(const Symbol& x);
  /// Views of the columns, in these proportions.
  static Symbols split(const Symbol& x, const std::vector<std::int64_t>& shares);
  /// Any activation that saves its input, such as GELU too.
  static Symbol silu(const Symbol& x);
  /// Any that saves its result, such as tanh too.
  static Symbol relu(const Symbol& x);
  /// `x * cos + cat(-second half, first half) * sin`, for a head in each row. Narrower tables
  /// rotate a part of it.
  static Symbol rotary(const Symbol& x, const Symbol& cos, const Symbol& sin);
  /// `log_softmax` in fp32, and `nll_loss`.
  static Symbol cross_entropy(const Symbol& logits);
  static Symbol linear_cross_entropy(const Symbol& hidden, const Affine& head, double soft_cap);
};

/// The calls of tandem/nn.h, under their names.
struct FusedCosts {
  static Symbol embedding(const Symbol& weight, const Symbol& ids, std::int64_t padding_idx);
  static Symbol linear(const Symbol& x, const Affine& layer);
  static Symbol joined_linear(const Symbol& x, const std::vector<Affine>& layers);
  static Symbol rms_norm(const Symbol& x, const Symbol& gain, double gain_offset);
  static std::array<Symbol, 2> add_norm_linear(const Symbol& x, const Symbol& branch,
                                               const Symbol& gain, double gain_offset,
                                               const std::vector<Affine>& layers);
  static Symbol swiglu(const Symbol& gate_and_up);
  static Symbol swiglu_linear(const Symbol& gate_and_up, const Affine& layer);
  static Symbol geglu_linear(const Symbol& gate_and_up, const Affine& layer);
  static Symbol rotary(const Symbol& x);
  static std::array<Symbol, 3> rotary_heads(const Symbol& joined, const HeadShape& heads);
  static Symbol linear_cross_entropy(const Symbol& hidden, const Affine& head, double soft_cap);
  /// `DeferredLoss::add_cross_entropy`.
  static Symbol deferred_cross_entropy(const Symbol& hidden, const Affine& head, double soft_cap);
  /// `branch.add_(stream)`, which is libtorch's, but safe only after a fused layer.
  static Symbol add(const Symbol& branch, const Symbol& stream);
};

}  // namespace tandem::detail::cost
