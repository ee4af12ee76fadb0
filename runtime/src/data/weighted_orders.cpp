#include "data/weighted_orders.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

using Wide = __uint128_t;

class DrawnOrder final : public Order {
 public:
  explicit DrawnOrder(std::vector<std::int64_t> shares) : ends_(std::move(shares)) {
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
  }

  std::int64_t at(std::int64_t position, Seed seed) const override {
    const auto chance = combine(mix(seed.value_or(0)), position);
    const auto draw = static_cast<std::int64_t>((Wide{chance} * ends_.back()) >> 64);
    return std::ranges::upper_bound(ends_, draw) - ends_.begin();
  }
  std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const override {
    std::vector<std::int64_t> shares;
    for (const auto i : indices) shares.push_back(ends_[i] - (i > 0 ? ends_[i - 1] : 0));
    return make_drawn_order(std::move(shares));
  }
  std::string describe() const override {
    return concat("drawn by weights ", std::hex,
                  std::accumulate(ends_.begin(), ends_.end(), std::uint64_t{0}, combine));
  }
  bool repeats() const override { return true; }

 private:
  std::vector<std::int64_t> ends_;
};

// Each source in turn takes its share of the positions that those before it have left, spaced as
// the pixels of a straight line are. So what it has had before any position is one division.
class MixedOrder final : public Order {
 public:
  MixedOrder(std::vector<MixedSource> sources, bool weighted)
      : sources_(std::move(sources)), weighted_(weighted) {
    for (const auto& source : sources_) shares_ += source.share;
  }

  std::int64_t at(std::int64_t position, Seed seed) const override {
    std::int64_t first = 0;
    auto left = shares_;
    for (std::size_t i = 0;; ++i) {
      const auto& source = sources_[i];
      const auto before = taken(position, source.share, left);
      if (taken(position + 1, source.share, left) > before)
        return first + source.order->at(before, seed_of(i, seed));
      position -= before;
      left -= source.share;
      first += source.size;
    }
  }

  void read_ahead(std::int64_t position, Seed seed) const override {
    auto left = shares_;
    for (std::size_t i = 0; left > 0; left -= sources_[i++].share) {
      const auto before = taken(position, sources_[i].share, left);
      if (sources_[i].share > 0) sources_[i].order->read_ahead(before, seed_of(i, seed));
      position -= before;
    }
  }

  std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const override {
    std::vector<MixedSource> parts;
    std::int64_t first = 0;
    for (const auto& source : sources_) {
      std::vector<std::int64_t> own;
      for (; !indices.empty() && indices[0] < first + source.size; indices = indices.subspan(1))
        own.push_back(indices[0] - first);
      first += source.size;
      if (own.empty()) continue;
      const auto size = std::ssize(own);
      parts.push_back({source.order->subset(own), size, weighted_ ? source.share : size});
    }
    if (std::ranges::all_of(parts, [](const MixedSource& part) { return part.share == 0; }))
      throw Error("[Subset] it has no sample of a source whose weight is above 0");
    return make_mixed_order(std::move(parts), weighted_);
  }

  std::string describe() const override {
    std::uint64_t hash = 0;
    for (const auto& source : sources_) {
      hash = combine(combine(combine(hash, source.size), source.share),
                     hash_bytes(source.order->describe()));
    }
    return concat("mixed as ", std::hex, hash);
  }
  bool repeats() const override { return weighted_ || any(&Order::repeats); }
  bool streams() const override { return any(&Order::streams); }

 private:
  static std::int64_t taken(std::int64_t positions, std::int64_t share, std::int64_t of) {
    return static_cast<std::int64_t>(static_cast<Wide>(positions) * share / of);
  }
  static Seed seed_of(std::size_t source, Seed seed) {
    return seed ? Seed(combine(~*seed, source)) : seed;
  }
  bool any(bool (Order::*property)() const) const {
    return std::ranges::any_of(sources_, property, &MixedSource::order);
  }

  std::vector<MixedSource> sources_;
  bool weighted_;
  std::int64_t shares_ = 0;
};

}  // namespace

std::vector<std::int64_t> to_shares(const std::string& what, std::span<const double> weights) {
  double largest = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!std::isfinite(weights[i]) || weights[i] < 0)
      throw Error(what, "[", i, "] is ", weights[i], "; use a finite number that is 0 or more");
    largest = std::max(largest, weights[i]);
  }
  if (largest == 0) throw Error(what, " are all 0");
  const int bits = std::min(48, 62 - static_cast<int>(std::bit_width(weights.size())));
  std::vector<std::int64_t> shares;
  shares.reserve(weights.size());
  for (const double weight : weights)
    shares.push_back(std::llround(std::ldexp(weight / largest, bits)));
  return shares;
}

std::shared_ptr<const Order> make_drawn_order(std::vector<std::int64_t> shares) {
  return std::make_shared<DrawnOrder>(std::move(shares));
}

std::shared_ptr<const Order> make_mixed_order(std::vector<MixedSource> sources, bool weighted) {
  return std::make_shared<MixedOrder>(std::move(sources), weighted);
}

}  // namespace tandem::detail
