// The costs of attention.cpp and attention_routes.cpp.
#include <algorithm>

#include "nn/chunk.h"
#include "nn/costs.h"

namespace tandem::detail::cost {
namespace {

// The softmax, in forward; backward takes twice as many. From cuDNN's times on an H200.
constexpr double kCyclesPerScore = 0.12;

// Of one head and sequence, less those that are hidden.
double visible_scores(const AttentionShape& shape) {
  const double length = real(shape.length);
  if (!shape.causal) return length * length;
  const double window = shape.window > 0 ? std::min(length, real(shape.window)) : length;
  // The first tokens have less than a window behind them.
  return (length * window) - (window * (window - 1) / 2);
}

// The queries that share a mask. Only FlashAttention has a window of its own, and needs none.
double masked_queries(const Symbol& query, const AttentionShape& shape) {
  if (shape.window == 0 || (query.tape->is_cuda() && query.width < kFloat)) return 0;
  return real(std::clamp<std::int64_t>(shape.length - shape.window, 0, kWindowBlock));
}

}  // namespace

Symbol attention(const Symbol& query, const Symbol& key, const Symbol& value,
                 const AttentionShape& shape) {
  auto& tape = *query.tape;
  // In fp32, a GPU's kernel knows no groups of heads.
  const bool repeats = tape.is_cuda() && query.width == kFloat && key.columns < query.columns;
  const Symbols kept = repeats ? Symbols{query.like(), query.like()} : Symbols{key, value};
  if (repeats) tape.add(strided_kernel(query.elements()) * 2);

  // Under a mask, the kernel computes the hidden scores too.
  const double block = masked_queries(query, shape);
  const double band = block + real(shape.window);
  const double heads = query.columns / real(shape.head_size);
  const double scores =
      heads *
      (block > 0 ? query.rows * band : query.rows / real(shape.length) * visible_scores(shape));
  const Work arithmetic{.flops = 4 * scores * real(shape.head_size),
                        .cycles = kCyclesPerScore * scores};
  tape.borrow(4 * block * band * query.width);
  const auto mask = tape.tensor(block, band, query.width);
  const auto row_sums = tape.tensor(query.rows, heads, kFloat);
  const auto blocks = query.like();
  tape.add(arithmetic + dense_kernel((2 * query.bytes()) + (2 * kept[0].bytes())));
  auto y = block > 0 ? query.like() : blocks;  // the blocks are joined

  const auto backward = [&tape, arithmetic, query, kept, grouped = key.shape(), repeats, block,
                         saved = Symbols{mask, row_sums, blocks}](const Symbols& /*gradients*/) {
    Symbols results = {query.like(), kept[0].like(), kept[1].like()};
    // The query's gradient is summed in fp32, and those of keys and values over their groups.
    tape.add((arithmetic * 2) + Work{.traffic = 12 * query.bytes(), .launches = 5});
    if (block > 0) tape.borrow(query.bytes());  // a block's gradient, at the whole length
    if (repeats) results = {results[0], grouped.like(), grouped.like()};
    return results;
  };
  tape.record({query, key, value}, {&y}, backward);
  return y;
}

}  // namespace tandem::detail::cost
