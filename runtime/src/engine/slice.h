#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// Slices are flat, so a program that sorts them by dim() puts all in one group, and nothing in its
// optimizer shows the mistake. Giving them their parameters' dimensions would break every program
// that takes them as flat. So a slice remembers whether the program has asked for its dimensions.
namespace tandem::detail {

/// Elements [start, start + length) of `storage`, which points at `shard`. Autograd does not
/// take it for a view, and it has a version of its own, which its data() shares.
at::Tensor make_slice(const c10::Storage& storage, const at::Tensor& shard, std::int64_t start,
                      std::int64_t length);
bool is_slice(const at::Tensor& tensor);

/// What a program has asked of a slice itself, outside libtorch's operators.
struct ShapeQueries {
  /// Its dim() or sizes(), which may have been on the way to its values.
  bool shape = false;
  /// Its dim(), and then at once that of another slice.
  bool dim_alone = false;
};
/// Returns and clears them.
ShapeQueries take_shape_queries(const at::Tensor& slice);

/// Whether slices remember this thread's queries. That slows each operator a little, so it is on
/// only from `Engine::parameters` until training goes on.
void record_shape_queries(bool on);

}  // namespace tandem::detail
