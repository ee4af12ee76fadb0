#include "runtime/schedule/race_checker.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <utility>

#include "support/ordering.h"
#include "tandem/error.h"

namespace tandem::test {
namespace {

using detail::concat;
using detail::Operation;
using Kind = Operation::Kind;

enum Memory : std::uint8_t { kWeights, kGradients, kPacked, kShard, kGradShard, kFrozenShard };

class Checker {
 public:
  Checker(int units, const detail::ScheduleOptions& options)
      : options_(options), made_(units + 1), stored_(units + 1), summed_(units + 1) {}

  // Throws the fault.
  void run(const Operation& operation) {
    now_ = operation;
    const auto [kind, lane, unit, buffer, signal, keeps_frozen] = operation;
    if (options_.single_rank && run_single_rank()) return;
    switch (kind) {
      case Kind::kCast:
        touch(kShard, unit, false);
        if (options_.in_place && !options_.single_rank) read_frozen();
        fill_weights();
        break;
      case Kind::kGather:
        if (options_.casts || options_.in_place) expect_weights();
        if (!options_.casts && !options_.in_place) touch(kShard, unit, false);
        if (!options_.in_place) read_frozen();
        fill_weights();
        break;
      case Kind::kBind:
      case Kind::kUnbind:
        expect_weights();
        if (!options_.single_rank) expect_frozen();
        bound_[buffer] = kind == Kind::kBind;
        touch(kWeights, buffer, false);
        break;
      case Kind::kOpen:
        require(!holder_[buffer], "opens a buffer whose gradient is not in its gradient shard yet");
        holder_[buffer] = unit;
        ++made_[unit];
        [[fallthrough]];
      case Kind::kClose: use_gradients(true); break;
      case Kind::kPack:
        use_gradients(false);
        touch(kPacked, buffer, true);
        packed_[buffer] = true;
        break;
      case Kind::kReduce:
        require(std::exchange(packed_[buffer], false) == options_.packs,
                "sends what was not packed");
        touch(kPacked, buffer, false);
        use_gradients(true);
        break;
      case Kind::kSumReplicas:
        require(stored_[unit] == made_[unit] && !summed_[unit],
                "sums across groups early, or twice");
        summed_[unit] = true;
        touch(kGradShard, unit, true);
        break;
      case Kind::kReduceToShard:
      case Kind::kStore:
      case Kind::kAccumulate:
        require(kind != Kind::kReduceToShard || !options_.packs, "sends what was not packed");
        require(kind != Kind::kReduceToShard || !options_.in_place, "reduces out of place");
        use_gradients(options_.packs);
        touch(kGradShard, unit, true);
        require((kind == Kind::kAccumulate) == (stored_[unit]++ > 0),
                "adds to stale data, or overwrites a gradient");
        holder_[buffer].reset();
        break;
      case Kind::kUpdate: update(); break;
      case Kind::kRecord: events_[{signal, buffer}] = clock(); break;
      case Kind::kWait:
        require(events_.contains({signal, buffer}), "waits for an event that was never recorded");
        merge(clock(), events_[{signal, buffer}]);
        break;
    }
  }

 private:
  VectorClock& clock() { return clocks_[static_cast<int>(now_.lane)]; }

  // Says whether the operation means something else in a group of one rank.
  bool run_single_rank() {
    const int unit = now_.unit;
    switch (now_.kind) {
      case Kind::kCast:
        require(!options_.binds_shards(), "copies a shard that could be bound");
        return false;
      case Kind::kBind:
      case Kind::kUnbind:
        if (!options_.binds_shards()) return false;
        touch(kShard, unit, false);
        bound_shards_ += now_.kind == Kind::kBind ? 1 : -1;
        return true;
      case Kind::kOpen:
        require(made_[unit]++ == stored_[unit], "opens a gradient that is open");
        require(!summed_[unit], "adds to a gradient after its sum across groups");
        touch(kGradShard, unit, true);
        return true;
      case Kind::kClose:
        require(++stored_[unit] == made_[unit], "closes a gradient that is not open");
        touch(kGradShard, unit, true);
        return true;
      case Kind::kRecord:
      case Kind::kWait:
        require(
            options_.replicated && now_.buffer == detail::kRootBuffer &&
                (now_.signal == detail::Signal::kFilled || now_.signal == detail::Signal::kReduced),
            "orders streams that share nothing");
        return false;
      case Kind::kUpdate: require(bound_shards_ == 0, "writes a shard that is bound"); return false;
      case Kind::kSumReplicas: return false;
      default: require(false, "stands in for a collective of one rank"); return true;
    }
  }

  std::string describe() const {
    return concat("operation ", static_cast<int>(now_.kind), " of unit ", now_.unit, " on buffer ",
                  now_.buffer);
  }

  void require(bool holds, const char* fault) const {
    if (!holds) throw Error(describe(), " ", fault);
  }

  void touch(Memory memory, int index, bool writes) {
    const std::uint64_t place = (std::uint64_t{memory} << 32) + index;
    if (const auto race = log_.add({place, place + 1, writes, describe()},
                                   static_cast<int>(now_.lane), clock())) {
      throw Error(*race);
    }
  }

  void fill_weights() {
    require(!bound_[now_.buffer], "overwrites weights that are bound");
    touch(kWeights, now_.buffer, true);
    contents_[now_.buffer] = {now_.unit, version_};
  }

  void expect_weights() {
    require(
        contents_.contains(now_.buffer) && contents_[now_.buffer] == std::pair(now_.unit, version_),
        "finds other weights than its latest");
  }

  // Every unit is taken to have frozen weights.
  void read_frozen() {
    if (now_.keeps_frozen) return;
    touch(kFrozenShard, now_.unit, false);
    frozen_contents_[now_.buffer] = {now_.unit, frozen_version_};
  }

  void expect_frozen() {
    require(frozen_contents_.contains(now_.buffer) &&
                frozen_contents_[now_.buffer] == std::pair(now_.unit, frozen_version_),
            "finds other frozen weights than its latest");
  }

  void use_gradients(bool writes) {
    require(holder_[now_.buffer] == now_.unit, "uses another unit's gradient buffer");
    touch(kGradients, now_.buffer, writes);
  }

  void update() {
    for (int unit = 0; unit < std::ssize(made_); ++unit) {
      require(summed_[unit] == (options_.replicated && made_[unit] > 0),
              "comes before the sum across groups");
      summed_[unit] = false;
      require(std::exchange(made_[unit], 0) == std::exchange(stored_[unit], 0),
              "comes before all gradients are in their shards");
      touch(kGradShard, unit, true);
      touch(kShard, unit, true);
      if (!now_.keeps_frozen) touch(kFrozenShard, unit, true);
    }
    if (!now_.keeps_frozen) ++frozen_version_;
    ++version_;
  }

  detail::ScheduleOptions options_;
  Operation now_;
  std::array<VectorClock, 2> clocks_;
  std::map<std::pair<detail::Signal, int>, VectorClock> events_;
  AccessLog log_;
  int version_ = 0;
  int frozen_version_ = 0;
  int bound_shards_ = 0;
  std::map<int, std::pair<int, int>> contents_;
  std::map<int, std::pair<int, int>> frozen_contents_;
  std::map<int, bool> bound_;
  std::array<std::optional<int>, detail::kGradientBuffers> holder_;
  std::array<bool, detail::kGradientBuffers> packed_{};
  std::vector<int> made_;
  std::vector<int> stored_;
  std::vector<bool> summed_;
};

}  // namespace

std::optional<std::string> find_fault(const Operations& operations, int units,
                                      const detail::ScheduleOptions& options) {
  Checker checker(units, options);
  try {
    for (const auto& operation : operations) checker.run(operation);
  } catch (const Error& fault) {
    return fault.what();
  }
  return std::nullopt;
}

Operations collectives_of(const Operations& operations) {
  Operations collectives;
  std::ranges::copy_if(operations, std::back_inserter(collectives), [](const Operation& operation) {
    return operation.kind == Kind::kGather || operation.kind == Kind::kReduce ||
           operation.kind == Kind::kReduceToShard || operation.kind == Kind::kSumReplicas;
  });
  return collectives;
}

}  // namespace tandem::test
