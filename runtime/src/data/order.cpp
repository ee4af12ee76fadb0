#include "data/order.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "data/sampler.h"
#include "io/checksum.h"

namespace tandem::detail {
namespace {

class PlainOrder final : public Order {
 public:
  explicit PlainOrder(std::int64_t size) : size_(size) {}

  std::int64_t at(std::int64_t position, Seed seed) const override {
    if (!seed) return position % size_;
    return permute(position % size_, size_, combine(*seed, position / size_));
  }
  std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const override {
    return std::make_shared<PlainOrder>(std::ssize(indices));
  }
  std::string describe() const override { return {}; }

 private:
  std::int64_t size_;
};

/// An order whose sample i is known outside as `numbers[i]`.
class Renumbered final : public Order {
 public:
  Renumbered(std::shared_ptr<const Order> order, std::vector<std::int64_t> numbers)
      : order_(std::move(order)), numbers_(std::move(numbers)) {}

  std::int64_t at(std::int64_t position, Seed seed) const override {
    return numbers_[order_->at(position, seed)];
  }
  std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const override {
    std::vector<std::int64_t> inside(numbers_.size());
    for (std::int64_t i = 0; i < std::ssize(numbers_); ++i) inside[numbers_[i]] = i;
    std::vector<std::int64_t> chosen;
    for (const auto index : indices) chosen.push_back(inside[index]);
    return subset_order(*order_, chosen);
  }
  std::string describe() const override { return order_->describe(); }
  bool repeats() const override { return order_->repeats(); }
  bool streams() const override { return order_->streams(); }
  void read_ahead(std::int64_t position, Seed seed) const override {
    order_->read_ahead(position, seed);
  }

 private:
  std::shared_ptr<const Order> order_;
  std::vector<std::int64_t> numbers_;
};

}  // namespace

std::shared_ptr<const Order> subset_order(const Order& order,
                                          std::span<const std::int64_t> indices) {
  if (std::ranges::is_sorted(indices)) return order.subset(indices);
  std::vector<std::int64_t> numbers(indices.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::sort(numbers, {}, [&](std::int64_t i) { return std::pair(indices[i], i); });
  std::vector<std::int64_t> sorted(indices.begin(), indices.end());
  std::ranges::sort(sorted);
  return std::make_shared<Renumbered>(order.subset(sorted), std::move(numbers));
}

std::shared_ptr<const Order> order_or_plain(std::shared_ptr<const Order> order, std::int64_t size) {
  return order ? std::move(order) : std::make_shared<PlainOrder>(size);
}

}  // namespace tandem::detail
