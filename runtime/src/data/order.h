#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace tandem {

/// Which sample comes at each position, epoch after epoch. Checkpoints store positions, so what an
/// order gives for a position and a seed may never change. Thread-safe.
class Order {
 public:
  /// Empty if the loader does not shuffle.
  using Seed = std::optional<std::uint64_t>;

  virtual ~Order() = default;
  virtual std::int64_t at(std::int64_t position, Seed seed) const = 0;
  /// The same kind of order over some of the samples, which it numbers from 0. `indices` ascend.
  virtual std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const = 0;
  /// What decides the order, besides the size and the seed. It is empty for a plain shuffle.
  virtual std::string describe() const = 0;
  /// Whether a sample may come twice in an epoch.
  virtual bool repeats() const { return false; }
  /// Whether samples are cheap to read in this order only.
  virtual bool streams() const { return false; }
  /// Starts to fetch what comes from `position` on.
  virtual void read_ahead(std::int64_t /*position*/, Seed /*seed*/) const {}
};

namespace detail {

/// `order`, or if that is null a new permutation of `size` samples in each epoch.
std::shared_ptr<const Order> order_or_plain(std::shared_ptr<const Order> order, std::int64_t size);

/// `Order::subset`, for indices in any order.
std::shared_ptr<const Order> subset_order(const Order& order,
                                          std::span<const std::int64_t> indices);

}  // namespace detail
}  // namespace tandem
