#include "data/window_order.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <tuple>
#include <utility>

#include "data/sampler.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

class WindowOrder final : public Order {
 public:
  WindowOrder(std::vector<std::int64_t> starts, std::int64_t window, FetchPieces fetch)
      : starts_(std::move(starts)),
        size_(starts_.back()),
        window_(std::max<std::int64_t>(1, std::min(window, size_))),
        fetch_(std::move(fetch)) {}

  std::int64_t at(std::int64_t position, Seed seed) const override {
    if (!seed) return position % size_;
    const auto key = combine(*seed, position / size_);
    const auto first = position % size_ / window_ * window_;
    const auto place = first + permute((position % size_) - first, std::min(window_, size_ - first),
                                       combine(key, first));
    const auto epoch = piece_order(key);
    const auto turn = epoch->turn_at(place);
    return starts_[epoch->pieces[turn]] + place - epoch->places[turn];
  }

  std::shared_ptr<const Order> subset(std::span<const std::int64_t> indices) const override {
    auto starts = starts_;
    for (auto& start : starts) start = std::ranges::lower_bound(indices, start) - indices.begin();
    // A window spans as many pieces as before.
    const auto window =
        static_cast<std::int64_t>(static_cast<double>(window_) *
                                  static_cast<double>(indices.size()) / static_cast<double>(size_));
    return make_window_order(std::move(starts), window, fetch_);
  }

  std::string describe() const override {
    std::uint64_t hash = 0;
    for (const auto start : starts_) hash = combine(hash, start);
    return concat("windows of ", window_, " over ", starts_.size() - 1, " pieces ", std::hex, hash);
  }

  bool streams() const override { return static_cast<bool>(fetch_); }

  void read_ahead(std::int64_t position, Seed seed) const override {
    if (!fetch_) return;
    // All of this window, and of the next one a part that grows to the whole by the middle of this.
    // That spreads the requests, and wastes few if the run ends here.
    auto first = position - (position % size_ % window_);
    const auto length = std::min(window_, size_ - (first % size_));
    const auto eighths = (position - first + window_ - length) / ((window_ + 7) / 8);
    const auto end = first + length + (window_ * std::min<std::int64_t>(eighths + 1, 4) / 4);
    {
      const FetchKey current = {first, eighths, seed};
      const std::scoped_lock lock(mutex_);
      if (std::exchange(last_fetch_, current) == current) return;
    }
    std::vector<std::int64_t> pieces;
    while (first < end) {
      const auto epoch = piece_order(seed ? Seed(combine(*seed, first / size_)) : seed);
      const auto place = first % size_;
      const auto count = std::min(end - first, size_ - place);
      for (auto turn = epoch->turn_at(place); epoch->places[turn] < place + count; ++turn) {
        if (epoch->places[turn + 1] > epoch->places[turn]) pieces.push_back(epoch->pieces[turn]);
      }
      first += count;
    }
    fetch_(pieces);
  }

 private:
  using FetchKey = std::tuple<std::int64_t, std::int64_t, Seed>;

  /// An epoch's pieces in shuffled order, and the place in the epoch at which each starts.
  struct PieceOrder {
    std::size_t turn_at(std::int64_t place) const {
      return std::ranges::upper_bound(places, place) - places.begin() - 1;
    }
    Seed key;
    std::vector<std::int64_t> pieces;
    std::vector<std::int64_t> places = {0};
  };

  std::shared_ptr<const PieceOrder> piece_order(Seed key) const {
    const std::scoped_lock lock(mutex_);
    for (const auto& epoch : recent_) {
      if (epoch->key == key) return epoch;
    }
    auto epoch = std::make_shared<PieceOrder>();
    epoch->key = key;
    const auto count = std::ssize(starts_) - 1;
    for (std::int64_t turn = 0; turn < count; ++turn) {
      const auto piece = epoch->pieces.emplace_back(key ? permute(turn, count, ~*key) : turn);
      epoch->places.push_back(epoch->places.back() + starts_[piece + 1] - starts_[piece]);
    }
    if (recent_.size() == 3) recent_.pop_front();
    return recent_.emplace_back(std::move(epoch));
  }

  std::vector<std::int64_t> starts_;
  std::int64_t size_;
  std::int64_t window_;
  FetchPieces fetch_;

  mutable std::mutex mutex_;
  mutable std::deque<std::shared_ptr<const PieceOrder>> recent_;
  mutable FetchKey last_fetch_ = {-1, 0, {}};
};

}  // namespace

std::int64_t piece_bytes(std::int64_t total) {
  return std::clamp<std::int64_t>(total / 512, 1 << 10, 1 << 22);
}

std::int64_t window_bytes(std::int64_t total) {
  return std::min<std::int64_t>(total / 16, 1 << 28);
}

std::shared_ptr<const Order> make_window_order(std::vector<std::int64_t> starts,
                                               std::int64_t window, FetchPieces fetch) {
  return std::make_shared<WindowOrder>(std::move(starts), window, std::move(fetch));
}

}  // namespace tandem::detail
