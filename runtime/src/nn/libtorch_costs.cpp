// The costs of libtorch's own operations, and of their derivatives.
#include <cmath>
#include <numeric>
#include <vector>

#include "nn/costs.h"

namespace tandem::detail::cost {
namespace {

// A kernel reads `inputs` tensors of its result's size.
Symbol pointwise(const Symbol& like, double inputs) {
  like.tape->add(dense_kernel((inputs + 1) * like.bytes()));
  return like.like();
}

Symbol as_view(Symbol x) {
  x.is_view = true;
  return x;
}

Symbol cast_copy(const Symbol& x, double width) {
  x.tape->add(width > x.width ? strided_kernel(x.elements())
                              : dense_kernel(x.elements() * (x.width + width)));
  return x.with_width(width);
}

// It keeps all of `x` alive.
Symbol column_view(Symbol x, double share) {
  x.columns = std::round(x.columns * share);
  return as_view(x.detached());
}

Symbol converted(const Symbol& x, double width) {
  if (x.width == width) return x;
  auto y = cast_copy(x, width);
  x.tape->record({x}, {&y}, [own = x.width](const Symbols& gradients) {
    return Symbols{cast_copy(gradients[0], own)};
  });
  return y;
}

// rsqrt(mean(x * x) + eps) for each row.
Symbol inverse_root_mean_square(const Symbol& x) {
  const auto squares = pointwise(x, 1);
  auto y = x.with_columns(1);
  x.tape->add({.traffic = squares.bytes(), .launches = 3});
  x.tape->record({x}, {&y}, [x](const Symbols& /*gradients*/) {
    // The mean's gradient, and 2 * x.pow(1) in two steps.
    const Symbols terms = {pointwise(x, 0), pointwise(x, 1), pointwise(x, 1)};
    return Symbols{pointwise(terms[0], 2)};
  });
  return y;
}

// One kernel forward, which saves the input and a figure or two for each row, and two backward.
Symbol norm_in_one_kernel(const Symbol& x, const Affine& weights) {
  auto y = pointwise(x, 1);
  const auto statistics = x.tape->tensor(x.rows, weights.bias.defined() ? 2 : 1, kFloat);
  const auto backward = [x, weights, statistics](const Symbols& /*gradients*/) {
    if (weights.weight.needs_gradient()) statistics.tape->add(dense_kernel(2 * x.bytes()));
    return Symbols{pointwise(x, 2), weights.weight.like(),
                   weights.bias.defined() ? weights.bias.like() : Symbol()};
  };
  x.tape->record({x, weights.weight, weights.bias}, {&y}, backward);
  return y;
}

Symbol plain_product(const Symbol& x, const Affine& layer, const Work& product, bool makes_logits) {
  auto& tape = *x.tape;
  auto y = tape.tensor(x.rows, layer.weight.rows, x.width, makes_logits);
  tape.add(product);
  const auto saved = layer.weight.needs_gradient() ? x : x.shape();
  const auto backward = [&tape, saved, layer, product](const Symbols& gradients) {
    Symbols results;
    // The gradients reach autograd through a reshape and a transposition.
    for (const auto& operand : {saved, layer.weight}) {
      if (operand.needs_gradient()) tape.add(product);
      results.push_back(operand.needs_gradient() ? as_view(operand.like()) : Symbol());
    }
    if (layer.bias.needs_gradient()) {
      tape.add(dense_kernel(gradients[0].bytes()));
      results.push_back(layer.bias.like());
    }
    return results;
  };
  tape.record({x, layer.weight, layer.bias}, {&y}, backward);
  return y;
}

Symbol plain_layer(const Symbol& x, const Affine& layer, bool makes_logits) {
  auto y =
      plain_product(x, layer, product_kernel(2 * x.rows * layer.weight.elements()), makes_logits);
  if (!layer.lora_a.defined()) return y;
  const double rank = layer.lora_a.rows;
  const auto inner = plain_product(x, {layer.lora_a}, thin_product(x, x.columns, rank), false);
  const auto outer =
      plain_product(inner, {layer.lora_b}, thin_product(x, y.columns, rank), makes_logits);
  return LibtorchCosts::add(y, LibtorchCosts::scale(outer));
}

Symbol activation(const Symbol& x, bool saves_result) {
  auto y = pointwise(x, 1);
  x.tape->record({x}, {&y}, [saved = saves_result ? y : x](const Symbols& /*gradients*/) {
    return Symbols{pointwise(saved, 2)};
  });
  return y;
}

}  // namespace

Symbol LibtorchCosts::embedding(const Symbol& weight, const Symbol& ids,
                                std::int64_t /*padding_idx*/) {
  auto& tape = *weight.tape;
  auto y = tape.tensor(ids.rows, weight.columns, weight.width);
  tape.add(dense_kernel(2 * y.bytes()));
  tape.record({weight}, {&y}, [&tape, weight](const Symbols& gradients) {
    tape.add({.traffic = 3 * gradients[0].bytes(), .launches = 12});  // it sorts the ids
    return Symbols{pointwise(weight, 0)};
  });
  return y;
}

Symbol LibtorchCosts::linear(const Symbol& x, const Affine& layer) {
  return plain_layer(x, layer, false);
}

// The CPU composes it of other operations, in fp32.
Symbol LibtorchCosts::rms_norm(const Symbol& x, const Symbol& gain, double gain_offset) {
  if (gain_offset != 0) return converted(rms_norm(converted(x, kFloat), gain, 0), x.width);
  if (x.tape->is_cuda()) return norm_in_one_kernel(x, {gain});
  auto y = [&] {
    const auto wide = converted(x, kFloat);
    const auto factors = inverse_root_mean_square(wide);
    return multiply(multiply(wide, factors), gain);
  }();
  return converted(y, x.width);
}

Symbol LibtorchCosts::layer_norm(const Symbol& x, const Affine& gain_and_bias) {
  return norm_in_one_kernel(x, gain_and_bias);
}

Symbol LibtorchCosts::add(const Symbol& a, const Symbol& b) {
  auto y = pointwise(a, 2);
  a.tape->record({a, b}, {&y},
                 [](const Symbols& gradients) { return Symbols{gradients[0], gradients[0]}; });
  return y;
}

Symbol LibtorchCosts::multiply(const Symbol& a, const Symbol& b) {
  auto& tape = *a.tape;
  const bool broadcasts = b.elements() < a.elements();
  const auto product = [&tape, broadcasts, result = a.shape()] {
    tape.add(broadcasts ? strided_kernel(result.elements()) : dense_kernel(3 * result.bytes()));
    return result.like();
  };
  auto y = product();
  // Each is saved for the other's gradient.
  const Symbols saved = {b.needs_gradient() ? a : a.shape(), a.needs_gradient() ? b : b.shape()};
  tape.record({a, b}, {&y}, [&tape, broadcasts, product, saved](const Symbols& /*gradients*/) {
    Symbols results;
    for (const auto& each : saved) results.push_back(each.needs_gradient() ? product() : Symbol());
    if (broadcasts && results[1].defined()) {
      tape.add(dense_kernel(results[1].bytes()));
      results[1] = saved[1].like();
    }
    return results;
  });
  return y;
}

Symbol LibtorchCosts::scale(const Symbol& x) {
  auto y = pointwise(x, 1);
  x.tape->record({x}, {&y},
                 [](const Symbols& gradients) { return Symbols{pointwise(gradients[0], 1)}; });
  return y;
}

Symbols LibtorchCosts::split(const Symbol& x, const std::vector<std::int64_t>& shares) {
  const double all = real(std::reduce(shares.begin(), shares.end()));
  Symbols parts;
  std::vector<Symbol*> outputs;
  parts.reserve(shares.size());
  outputs.reserve(shares.size());
  for (const auto share : shares)
    outputs.push_back(&parts.emplace_back(column_view(x, real(share) / all)));
  x.tape->record({x}, outputs, [whole = x.shape()](const Symbols& /*gradients*/) {
    return Symbols{pointwise(whole, 1)};  // they are joined
  });
  return parts;
}

Symbol LibtorchCosts::silu(const Symbol& x) { return activation(x, false); }

Symbol LibtorchCosts::relu(const Symbol& x) { return activation(x, true); }

// Either way it is two products with a table, a negation of one half, a concatenation and a sum,
// none of them on contiguous tensors alone.
Symbol LibtorchCosts::rotary(const Symbol& x, const Symbol& cos, const Symbol& sin) {
  if (const auto rest = std::llround(x.columns - cos.columns); rest > 0) {
    const auto parts = split(x, {std::llround(cos.columns), rest});
    const auto turned = rotary(parts[0], cos, sin);
    auto joined = pointwise(x, 1);
    x.tape->record(
        {turned, parts[1]}, {&joined}, [share = cos.columns / x.columns](const Symbols& gradients) {
          return Symbols{column_view(gradients[0], share), column_view(gradients[0], 1 - share)};
        });
    return joined;
  }
  const auto rotated = [](const Symbol& from, double temporaries) {
    from.tape->add((strided_kernel(from.elements()) * 4) + strided_kernel(from.elements() / 2));
    auto to = from.like();
    from.tape->borrow(temporaries * from.bytes());
    return to;
  };
  auto y = rotated(x, 3.5);
  x.tape->record({x}, {&y}, [rotated](const Symbols& gradients) {
    return Symbols{rotated(gradients[0], 1.5)};
  });
  return y;
}

Symbol LibtorchCosts::cross_entropy(const Symbol& logits) {
  auto& tape = *logits.tape;
  auto scores = [&] {
    const auto wide = converted(logits, kFloat);
    auto result = pointwise(wide, 2);  // it reads each row for its sum, and once more
    tape.record({wide}, {&result}, [saved = result](const Symbols& /*gradients*/) {
      return Symbols{pointwise(saved, 3)};
    });
    return result;
  }();
  auto losses = tape.tensor(logits.rows, 1, kFloat);
  tape.add(dense_kernel(losses.bytes()));
  tape.record({scores}, {&losses},
              [scores](const Symbols& /*gradients*/) { return Symbols{pointwise(scores, 0)}; });
  return losses;
}

Symbol LibtorchCosts::linear_cross_entropy(const Symbol& hidden, const Affine& head,
                                           double soft_cap) {
  const auto logits = [&] {
    auto scores = plain_layer(hidden, head, true);
    return soft_cap > 0 ? scale(relu(scale(scores))) : scores;
  };
  return cross_entropy(logits());
}

}  // namespace tandem::detail::cost
