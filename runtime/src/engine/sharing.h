#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tandem::detail {

class Unit;

/// Finds weights that are shared in a way that sharding would silently undo.
///
/// Sharding gives each parameter new memory, and names are known only in `attach`. So overlaps are
/// recorded as each module is sharded, and reported at the end.
class SharingCheck {
 public:
  /// Call it for each unit's module before it is sharded, and then for the whole model.
  void add(const torch::nn::Module& module, const std::vector<std::shared_ptr<Unit>>& units);
  /// Throws, naming both paths, unless all sharing is of one tensor within one unit or the root.
  void check(const torch::nn::Module& model) const;

 private:
  struct Span {
    at::Tensor tensor;
    bool sharded;
    std::int64_t begin;
    std::int64_t end;
  };
  struct Memory {
    /// Keeps the address from being reused, but not the data.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::vector<Span> spans;
  };

  std::unordered_map<const void*, Memory> memories_;
  std::optional<std::pair<at::Tensor, at::Tensor>> overlap_;
};

}  // namespace tandem::detail
