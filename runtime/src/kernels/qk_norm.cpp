// qk-norm as a table's norm and then its rotary.
#include <ATen/ATen.h>

#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace {

/// The query (0) or the key (1) of a joined tensor, with what shares a norm in the last dimension.
at::Tensor norm_rows(const QkNormOperands& in, const at::Tensor& joined, std::size_t part) {
  const auto keys = in.key_heads * in.size;
  const auto queries = joined.size(2) - (2 * keys);
  const auto all = part == 0 ? joined.narrow(2, 0, queries) : joined.narrow(2, queries, keys);
  const auto span = in.gains[part].size(0);
  return all.unflatten(2, {all.size(2) / span, span});
}

NormOperands norm_of_part(const QkNormOperands& in, std::size_t part) {
  return {norm_rows(in, in.joined, part), in.gains[part], in.eps, in.gain_offset};
}

}  // namespace

Tensors split_heads(const at::Tensor& joined, std::int64_t size, std::int64_t key_heads) {
  const auto heads = joined.size(2) / size;
  return joined.unflatten(2, {heads, size})
      .transpose(1, 2)
      .split_with_sizes({heads - (2 * key_heads), key_heads, key_heads}, 1);
}

Tensors empty_heads(const Tensors& like) {
  Tensors heads;
  for (const auto& part : like)
    heads.push_back(at::empty_permuted(part.sizes(), {0, 2, 1, 3}, part.options()));
  return heads;
}

Tensors qk_norm_in_steps(const Table& table, const QkNormOperands& in) {
  auto from = split_heads(in.joined, in.size, in.key_heads);
  auto to = empty_heads(from);
  for (const std::size_t part : {0, 1}) {
    const auto normed = table.norm(norm_of_part(in, part), {}, {}, {});
    from[part] = normed.reshape(from[part].transpose(1, 2).sizes()).transpose(1, 2);
  }
  table.rotary(from, in.cos, in.sin, false, to, {});
  return to;
}

at::Tensor qk_norm_backward_in_steps(const Table& table, const QkNormOperands& in,
                                     at::TensorList gradients,
                                     const std::array<Destination, 2>& d_gains,
                                     const at::Tensor& amax) {
  auto d_joined = at::empty(in.joined.sizes(), in.joined.options());
  table.rotary(gradients, in.cos, in.sin, true, split_heads(d_joined, in.size, in.key_heads), {});
  for (const std::size_t part : {0, 1}) {
    const auto rows = norm_rows(in, d_joined, part);
    rows.copy_(table.norm_backward(norm_of_part(in, part), rows, {}, d_gains[part], false, {}).dx);
  }
  if (amax.defined())
    (d_joined.scalar_type() == at::kBFloat16 ? table : libtorch_table()).raise_amax(d_joined, amax);
  return d_joined;
}

}  // namespace tandem::detail::kernels
