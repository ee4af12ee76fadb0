#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "schedule/operation.h"
#include "tandem/engine.h"

namespace tandem::test {

/// Follows an attached engine's operations. It fills buffers with NaN as they become free, but for
/// frozen weights that may stay there, and tells the CUDA doubles what compute touches.
class Watch {
 public:
  using Operation = detail::Operation;

  explicit Watch(Engine& engine);
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// The operations of one kind since `forget`, except the root's.
  std::vector<Operation> seen(Operation::Kind kind) const;
  void forget() { seen_.clear(); }
  /// Queues a pause on one of the engine's streams.
  void pause(detail::Lane lane, int microseconds) const;

  /// Runs before each operation.
  std::function<void(const Operation&)> before;

 private:
  void observe(const Operation& operation);

  Engine& engine_;
  std::vector<Operation> seen_;
  /// By weight buffer, where the frozen weights of its last gather start; 0 before one is seen.
  std::map<int, std::int64_t> frozen_starts_;
};

}  // namespace tandem::test
