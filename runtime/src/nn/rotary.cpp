// Rotary positions, and the norms of query and key before them.
#include <ATen/ATen.h>

#include <array>
#include <optional>

#include "engine/weight_gradient.h"
#include "kernels/choice.h"
#include "kernels/table.h"
#include "nn/gradient_amax.h"
#include "nn/node.h"
#include "tandem/error.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

using detail::AmaxSender;
using detail::as_one_node;
using detail::Tensors;
using detail::kernels::QkNormOperands;
using detail::kernels::split_heads;
using detail::kernels::table_for;

/// For heads of [batch, heads, length, size].
void check_tables(const char* call, const at::Tensor& cos, const at::Tensor& sin,
                  at::IntArrayRef heads, bool may_be_narrower) {
  if (!cos.defined() || !sin.defined()) throw Error("[", call, "] a table is undefined");
  const auto batch = heads[0], length = heads[2], size = heads[3];
  const auto width = may_be_narrower && cos.dim() > 0 ? cos.size(-1) : size;
  const bool has_shape = cos.sizes() == at::IntArrayRef{length, width} ||
                         cos.sizes() == at::IntArrayRef{batch, length, width};
  if (!has_shape || sin.sizes() != cos.sizes() || width % 2 != 0 || width == 0 || width > size) {
    throw Error("[", call, "] the tables are ", cos.sizes(), " and ", sin.sizes(),
                "; both must be [", length, ", width] or [", batch, ", ", length,
                ", width], and the width even and ", may_be_narrower ? "at most " : "",
                "the head size, ", size);
  }
}

/// The tables are the last two.
bool needs_plain_rotary(const Tensors& operands) {
  if (!operands.back().requires_grad() && !operands[operands.size() - 2].requires_grad())
    return detail::needs_plain_operations(operands);
  detail::kernels::note_fallback(operands[0].device(), "the rotary tables require a gradient");
  return true;
}

void check_gains(const HeadOptions& options, const Tensors& heads) {
  const auto& query = options.query_gain;
  const auto& key = options.key_gain;
  if (!query.defined() && !key.defined()) return;
  if (!query.defined() || !key.defined())
    throw Error("[rotary_heads] only one of query_gain and key_gain is defined; set both or none");
  const auto size = heads[0].size(3);
  const auto queries = heads[0].size(1) * size, keys = heads[1].size(1) * size;
  const auto have = [&](std::int64_t of_query, std::int64_t of_key) {
    return query.sizes() == at::IntArrayRef{of_query} && key.sizes() == at::IntArrayRef{of_key};
  };
  if (have(size, size) || have(queries, keys)) return;
  throw Error("[rotary_heads] the gains are ", query.sizes(), " and ", key.sizes(),
              "; both must be [", size, "] for a norm of each head, or they must be [", queries,
              "] and [", keys, "]");
}

at::Tensor plain_head(at::Tensor x, const at::Tensor& gain, const HeadOptions& options,
                      const at::Tensor& cos, const at::Tensor& sin) {
  const auto size = x.size(3);
  if (gain.defined()) {
    const auto tokens = x.transpose(1, 2);
    const auto rows = gain.size(0) == size ? tokens : tokens.flatten(2);
    x = rms_norm(rows, gain, options.eps, options.gain_offset).reshape_as(tokens).transpose(1, 2);
  }
  if (!cos.defined()) return x;
  const auto width = cos.size(-1);
  if (width == size) return rotary(x, cos, sin);
  const auto turned = rotary(x.narrow(3, 0, width), cos, sin);
  return at::cat({turned, x.slice(3, width)}, 3);
}

/// With zeros for the heads that were not used.
Tensors all_defined(Tensors gradients, const Tensors& like) {
  for (std::size_t part = 0; part < gradients.size(); ++part) {
    if (!gradients[part].defined())
      gradients[part] = at::zeros(like[part].sizes(), like[part].options());
  }
  return gradients;
}

Tensors rotated_heads(const at::Tensor& joined, const at::Tensor& cos, const at::Tensor& sin,
                      std::int64_t size, std::int64_t key_heads) {
  const auto forward = [&] {
    const auto from = split_heads(joined, size, key_heads);
    auto to = detail::kernels::empty_heads(from);
    table_for(joined).rotary(from, cos, sin, false, to, {});
    return to;
  };
  const auto backward = [=, sizes = joined.sizes().vec(), options = joined.options()](
                            const Tensors& tables, const Tensors& gradients, const auto&) {
    const auto all = at::empty(sizes, options);
    const auto to = split_heads(all, size, key_heads);
    const AmaxSender sender(all);
    table_for(all).rotary(all_defined(gradients, to), tables[0], tables[1], true, to,
                          sender.amax());
    sender.send(all);
    return Tensors{all};
  };
  return as_one_node("rotary_heads", {joined}, {cos, sin}, forward, backward);
}

Tensors normed_heads(const QkNormOperands& in) {
  const auto backward = [size = in.size, key_heads = in.key_heads, eps = in.eps,
                         offset = in.gain_offset](const Tensors& saved, const Tensors& gradients,
                                                  const std::vector<bool>& needed) {
    const auto& joined = saved[0];
    std::array<std::optional<detail::WeightGradient>, 2> of_gains;
    std::array<detail::kernels::Destination, 2> destinations;
    for (const std::size_t part : {0, 1}) {
      if (!needed[1 + part] || !gradients[part].defined()) continue;
      const auto& gradient = of_gains[part].emplace(saved[1 + part], true);
      destinations[part] = {gradient.place, gradient.adds};
    }
    const AmaxSender sender(joined);
    Tensors all = {table_for(joined).qk_norm_backward(
        {joined, size, key_heads, {saved[1], saved[2]}, eps, offset, saved[3], saved[4]},
        all_defined(gradients, split_heads(joined, size, key_heads)), destinations, sender.amax())};
    sender.send(all[0]);
    for (const auto& each : of_gains) all.push_back(each ? each->for_autograd() : at::Tensor());
    return all;
  };
  return as_one_node(
      "rotary_heads", {in.joined, in.gains[0], in.gains[1]},
      {in.joined, in.gains[0], in.gains[1], in.cos, in.sin},
      [&] { return table_for(in.joined).qk_norm(in); }, backward);
}

}  // namespace

at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (x.dim() != 4)
    throw Error("[rotary] the input is ", x.sizes(), "; it must be [batch, heads, length, size]");
  check_tables("rotary", cos, sin, x.sizes(), false);
  if (needs_plain_rotary({x, cos, sin})) {
    const auto halves = x.tensor_split(2, -1);
    return x * cos.unsqueeze(-3) + at::cat({-halves[1], halves[0]}, -1) * sin.unsqueeze(-3);
  }
  const auto rotate = [](const at::Tensor& from, const Tensors& tables, bool backward) {
    auto to = at::empty_like(from);
    if (to.stride(3) != 1) to = at::empty(from.sizes(), from.options());
    table_for(from).rotary(from, tables[0], tables[1], backward, to, {});
    return Tensors{to};
  };
  return as_one_node(
      "rotary", {x}, {cos, sin}, [&] { return rotate(x, {cos, sin}, false); },
      [rotate](const Tensors& tables, const Tensors& gradients, const auto&) {
        return rotate(gradients[0], tables, true);
      })[0];
}

std::array<at::Tensor, 3> rotary_heads(const at::Tensor& joined, const at::Tensor& cos,
                                       const at::Tensor& sin, std::int64_t key_heads,
                                       const HeadOptions& options) {
  if (options.size == 0 && (!cos.defined() || cos.dim() == 0))
    throw Error("[rotary_heads] the head size is unknown; pass tables, or set the options' size");
  const auto size = options.size != 0 ? options.size : cos.size(-1);
  if (joined.dim() != 3 || size <= 0 || joined.size(2) % size != 0 || key_heads < 1 ||
      joined.size(2) / size <= 2 * key_heads) {
    throw Error("[rotary_heads] the input is ", joined.sizes(), "; it must be [batch, length, ",
                "channels], with heads of ", size, " for a query, ", key_heads, " keys and ",
                key_heads, " values");
  }
  const auto& query_gain = options.query_gain;
  const auto& key_gain = options.key_gain;
  auto parts = split_heads(joined, size, key_heads);
  if (cos.defined() || sin.defined())
    check_tables("rotary_heads", cos, sin, parts[0].sizes(), true);
  check_gains(options, parts);
  if (needs_plain_rotary({joined, query_gain, key_gain, cos, sin})) {
    return {plain_head(parts[0], query_gain, options, cos, sin),
            plain_head(parts[1], key_gain, options, cos, sin), parts[2]};
  }
  parts = query_gain.defined() ? normed_heads({joined,
                                               size,
                                               key_heads,
                                               {query_gain, key_gain},
                                               options.eps,
                                               options.gain_offset,
                                               cos,
                                               sin})
                               : rotated_heads(joined, cos, sin, size, key_heads);
  return {parts[0], parts[1], parts[2]};
}

}  // namespace tandem::nn
