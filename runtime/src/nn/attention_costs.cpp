// The costs of attention.cpp, attention_routes.cpp and split_attention.cpp.
#include <algorithm>
#include <cmath>
#include <numeric>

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

// A strided copy of each of `count` tensors into a message, or out of one.
void copy_heads(const Symbol& message, double count) {
  message.tape->add(strided_kernel(message.elements() / count) * count);
}

Symbol exchange_heads(const Symbol& message) {
  message.tape->add({.in_context = {1, message.bytes()}});
  return message.like();
}

// The query, key and value of whole rows, with this rank's heads. They are views of one message.
Symbols to_whole_rows(const Symbols& parts, const AttentionShape& shape) {
  auto& tape = *parts[0].tape;
  const auto& job = tape.job();
  const double rows = parts[0].rows / real(job.part_of(shape.length)) * real(shape.length);
  Symbols shapes;
  std::vector<double> shares;
  for (const auto& part : parts) {
    const auto heads = std::llround(part.columns) / shape.head_size;
    shares.push_back(real(heads / std::gcd(heads, job.context_size) * shape.head_size));
    shapes.push_back(part.shape());
  }
  const auto pack = [&tape, padded = parts[0].rows * job.context_size, width = parts[0].width,
                     columns = std::reduce(shares.begin(), shares.end())] {
    auto message = tape.tensor(padded, columns, width);
    copy_heads(message, 3);
    return message;
  };
  auto message = exchange_heads(pack());
  tape.record(parts, {&message}, [shapes](const Symbols& gradients) {
    const auto received = exchange_heads(gradients[0]);
    copy_heads(received, 3);
    return Symbols{shapes[0].like(), shapes[1].like(), shapes[2].like()};
  });
  Symbols whole(3, message.detached());
  for (std::size_t i = 0; i < whole.size(); ++i) {
    whole[i].rows = rows;
    whole[i].columns = shares[i];
  }
  tape.record({message}, {whole.data(), &whole[1], &whole[2]},
              [pack](const Symbols& /*gradients*/) { return Symbols{pack()}; });
  return whole;
}

// A result of one unpadded row is a message as it is.
Symbol to_parts(const Symbol& whole, const Symbol& like, const AttentionShape& shape) {
  auto& tape = *whole.tape;
  const auto copied = [](const Symbol& from) {
    copy_heads(from, 1);
    return from.like();
  };
  const bool is_message = whole.elements() == like.elements() && whole.rows == real(shape.length);
  auto y = [&] {
    const auto received = exchange_heads(is_message ? whole : copied(like));
    return copied(like);
  }();
  tape.record({whole}, {&y}, [copied](const Symbols& gradients) {
    return Symbols{exchange_heads(copied(gradients[0]))};
  });
  return y;
}

}  // namespace

Symbol split_attention(const Symbol& query, const Symbol& key, const Symbol& value,
                       const AttentionShape& shape) {
  if (query.tape->job().context_size == 1) return attention(query, key, value, shape);
  const auto whole = to_whole_rows({query, key, value}, shape);
  return to_parts(attention(whole[0], whole[1], whole[2], shape), query.shape(), shape);
}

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
