#include "runtime/schedule/race_checker.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "runtime/schedule/lane_order.h"
#include "tandem/error.h"

namespace tandem::test {
namespace {

using detail::Operation;
using detail::Signal;
using Kind = Operation::Kind;

// How far a compute shard has come since its weights changed.
enum class Stage : std::uint8_t { kStale, kRefreshed, kMeasured, kShared, kQuantized };

class Checker : LaneOrder {
 public:
  Checker(int units, const detail::ScheduleOptions& options)
      : options_(options),
        made_(units + 1),
        stored_(units + 1),
        summed_(units + 1),
        stages_(units + 1) {}

  // Throws the fault.
  void run(const Operation& operation) {
    now = operation;
    const auto [kind, lane, unit, buffer, signal, keeps_frozen, chunk] = operation;
    if (options_.single_rank && run_single_rank()) return;
    switch (kind) {
      case Kind::kCast:
        read_shard();
        if (options_.in_place && !options_.single_rank) read_frozen();
        fill_weights();
        break;
      case Kind::kGather:
        if (options_.casts || options_.in_place) expect_weights();
        if (!options_.casts && !options_.in_place) read_shard();
        if (!options_.in_place) read_frozen();
        fill_weights();
        break;
      case Kind::kBind:
      case Kind::kUnbind:
        expect_weights();
        if (!options_.single_rank) expect_frozen();
        // Experts that no other rank of the group has may be bound to the shard itself.
        if (!options_.single_rank) read_shard();
        bound_[buffer] = kind == Kind::kBind;
        touch(kWeights, buffer, false);
        break;
      case Kind::kOpen:
        require(!summed_[unit], "adds to a gradient after its sum across groups");
        take_gradient_buffer();
        ++made_[unit];
        [[fallthrough]];
      case Kind::kClose:
        use_gradients(true);
        if (!options_.rounds_gradients) touch(kLocalGradShard, unit, true);
        break;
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
        if (options_.rounds_gradients) {
          use_gradients(true);
        } else {
          touch(kGradShard, unit, true);
          touch(kLocalGradShard, unit, true);
        }
        break;
      case Kind::kWiden:
        require(stored_[unit] == made_[unit], "widens a gradient that is not complete");
        take_gradient_buffer();
        touch(kGradShard, unit, false);
        use_gradients(true);
        break;
      case Kind::kRoundSum:
        require(summed_[unit], "rounds what was not summed");
        use_gradients(false);
        touch(kGradShard, unit, true);
        holder_[buffer].reset();
        break;
      case Kind::kReduceToShard:
      case Kind::kStore:
      case Kind::kAccumulate:
        require(kind != Kind::kReduceToShard || !options_.packs, "sends what was not packed");
        require(kind != Kind::kReduceToShard || !options_.in_place, "reduces out of place");
        require(kind != Kind::kReduceToShard || !options_.rounds_gradients,
                "reduces fp32 into bf16");
        use_gradients(options_.packs);
        touch(kGradShard, unit, true);
        require((kind == Kind::kAccumulate) == (stored_[unit]++ > 0),
                "adds to stale data, or overwrites a gradient");
        holder_[buffer].reset();
        break;
      case Kind::kUpload:
      case Kind::kUpdateChunk:
      case Kind::kDownload: pass_chunk(); break;
      case Kind::kUpdate: update(); break;
      case Kind::kRefresh:
      case Kind::kFindMaxima:
      case Kind::kShareMaxima:
      case Kind::kQuantize: refresh(); break;
      case Kind::kRecord: record(); break;
      case Kind::kWait: wait(); break;
      case Kind::kHostWait:
        wait_on_host();
        updated_chunks_.clear();  // an optimizer may take several passes
        has_passed_chunks_ = true;
        break;
    }
  }

 private:
  // Says whether the operation means something else in a group of one rank.
  bool run_single_rank() {
    const int unit = now.unit;
    switch (now.kind) {
      case Kind::kCast:
        require(!options_.binds_shards(), "copies a shard that could be bound");
        return false;
      case Kind::kBind:
      case Kind::kUnbind:
        if (!options_.binds_shards()) return false;
        read_shard();
        bound_shards_ += now.kind == Kind::kBind ? 1 : -1;
        return true;
      case Kind::kOpen:
        if (!options_.opens_grad_shards()) return false;
        require(made_[unit]++ == stored_[unit], "opens a gradient that is open");
        require(!summed_[unit], "adds to a gradient after its sum across groups");
        touch(kGradShard, unit, true);
        return true;
      case Kind::kClose:
        if (!options_.opens_grad_shards()) return false;
        require(++stored_[unit] == made_[unit], "closes a gradient that is not open");
        touch(kGradShard, unit, true);
        return true;
      case Kind::kStore:
      case Kind::kAccumulate:
        require(!options_.opens_grad_shards(), "stores a gradient that is in its shard");
        return false;
      case Kind::kRecord:
      case Kind::kWait:
        require(is_signalled_on_one_rank(), "orders streams that share nothing");
        return false;
      case Kind::kUpdate: require(bound_shards_ == 0, "writes a shard that is bound"); return false;
      case Kind::kGather:
      case Kind::kPack:
      case Kind::kReduce:
      case Kind::kReduceToShard:
      case Kind::kShareMaxima:
        require(false, "stands in for a collective of one rank");
        return true;
      default: return false;
    }
  }

  bool is_signalled_on_one_rank() const {
    switch (now.signal) {
      case Signal::kReady:
      case Signal::kFree: return false;
      case Signal::kFilled:
      case Signal::kReduced:
        return options_.replicated &&
               (now.buffer == detail::kRootBuffer || options_.rounds_gradients);
      default: return options_.offloads;
    }
  }

  // The host is done with an offloaded shard before it queues anything else.
  void touch_shard(int unit, bool writes) {
    if (!options_.offloads) return touch(kShard, unit, writes);
    touch_on_host(kShard, unit, writes);
  }

  // What a cast, gather or bind starts from.
  void read_shard() {
    if (!options_.has_compute_shards()) return touch(kShard, now.unit, false);
    require(stages_[now.unit] == (options_.fp8 ? Stage::kQuantized : Stage::kRefreshed),
            "reads a compute shard that is stale");
    touch(kComputeShard, now.unit, false);
  }

  void advance(int unit, Stage from, Stage to) {
    require(std::exchange(stages_[unit], to) == from, "refreshes out of order, or twice");
  }

  void refresh() {
    require(now.kind == Kind::kRefresh ? options_.has_compute_shards() : options_.fp8,
            "refreshes what does not exist");
    require(bound_shards_ == 0, "writes a compute shard that is bound");
    if (now.kind == Kind::kRefresh) {
      advance(now.unit, Stage::kStale, Stage::kRefreshed);
      touch_shard(now.unit, false);
      touch(kComputeShard, now.unit, true);
      return;
    }
    touch(kMaxima, 0, now.kind != Kind::kQuantize);
    for (int unit = 0; unit < std::ssize(stages_); ++unit) {
      if (now.kind == Kind::kShareMaxima) {
        advance(unit, Stage::kMeasured, Stage::kShared);
        continue;
      }
      touch(options_.offloads ? kComputeShard : kShard, unit, false);
      if (now.kind == Kind::kFindMaxima) {
        advance(unit, Stage::kRefreshed, Stage::kMeasured);
      } else {
        advance(unit, options_.single_rank ? Stage::kMeasured : Stage::kShared, Stage::kQuantized);
        touch(kComputeShard, unit, true);
      }
    }
  }

  void pass_chunk() {
    require(options_.offloads, "moves state that is not offloaded");
    const auto last = std::exchange(chunks_[now.buffer], now);
    const auto follows = [&](Kind kind) {
      return last && last->kind == kind && last->unit == now.unit && last->chunk == now.chunk;
    };
    if (now.kind == Kind::kUpload) {
      require(!last, "overwrites a chunk that the host does not have yet");
      touch(kShard, now.unit, false, now.chunk);
      touch(kOffloadBuffer, now.buffer, true);
    } else if (now.kind == Kind::kUpdateChunk) {
      require(follows(Kind::kUpload), "finds another chunk than its own");
      require(updated_chunks_.emplace(now.unit, now.chunk).second, "updates a chunk twice");
      expect_gradient(now.unit);
      touch(kOffloadBuffer, now.buffer, true);
      touch(kGradShard, now.unit, true, now.chunk);
      touch(kComputeShard, now.unit, true, now.chunk);
    } else {
      require(follows(Kind::kUpdateChunk), "finds another chunk than its own, updated");
      touch(kOffloadBuffer, now.buffer, false);
      touch(kShard, now.unit, true, now.chunk);
      chunks_[now.buffer].reset();
    }
  }

  void fill_weights() {
    require(!bound_[now.buffer], "overwrites weights that are bound");
    touch(kWeights, now.buffer, true);
    contents_[now.buffer] = {now.unit, version_};
  }

  void expect_weights() {
    require(
        contents_.contains(now.buffer) && contents_[now.buffer] == std::pair(now.unit, version_),
        "finds other weights than its latest");
  }

  // Every unit is taken to have frozen weights.
  void read_frozen() {
    if (now.keeps_frozen) return;
    touch(kFrozenShard, now.unit, false);
    frozen_contents_[now.buffer] = {now.unit, frozen_version_};
  }

  void expect_frozen() {
    require(frozen_contents_.contains(now.buffer) &&
                frozen_contents_[now.buffer] == std::pair(now.unit, frozen_version_),
            "finds other frozen weights than its latest");
  }

  void take_gradient_buffer() {
    require(now.buffer < options_.gradient_buffers(), "uses a buffer that does not exist");
    require(!holder_[now.buffer], "takes a buffer whose gradient is not in its shard yet");
    holder_[now.buffer] = now.unit;
  }

  void use_gradients(bool writes) {
    require(holder_[now.buffer] == now.unit, "uses another unit's gradient buffer");
    touch(kGradients, now.buffer, writes);
  }

  void expect_gradient(int unit) const {
    require(summed_[unit] == (options_.replicated && made_[unit] > 0),
            "comes before the sum across groups");
    require(made_[unit] == stored_[unit] && std::ranges::count(holder_, unit) == 0,
            "comes before all gradients are in their shards");
  }

  void update() {
    for (int unit = 0; unit < std::ssize(made_); ++unit) {
      expect_gradient(unit);
      summed_[unit] = false;
      made_[unit] = stored_[unit] = 0;
      touch(kGradShard, unit, true);
      touch(kLocalGradShard, unit, true);
      touch_shard(unit, true);
      if (!now.keeps_frozen) touch(kFrozenShard, unit, true);
      // Whatever was written, the FP8 weights of all units are cast again.
      const bool is_stale = !has_passed_chunks_ && (now.unit < 0 || now.unit == unit);
      stages_[unit] = is_stale ? Stage::kStale : std::min(stages_[unit], Stage::kRefreshed);
    }
    for (int buffer = 0; buffer < detail::kOffloadBuffers; ++buffer) {
      require(!chunks_[buffer], "comes before the host has all chunks");
      touch(kOffloadBuffer, buffer, true);  // until the next update, it may be compute's memory
    }
    has_passed_chunks_ = false;
    if (!now.keeps_frozen) ++frozen_version_;
    ++version_;
  }

  detail::ScheduleOptions options_;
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
  std::vector<Stage> stages_;
  /// By offload buffer, the last operation on the chunk that it holds.
  std::array<std::optional<Operation>, detail::kOffloadBuffers> chunks_;
  std::set<std::pair<int, int>> updated_chunks_;
  bool has_passed_chunks_ = false;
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
           operation.kind == Kind::kReduceToShard || operation.kind == Kind::kSumReplicas ||
           operation.kind == Kind::kShareMaxima;
  });
  return collectives;
}

}  // namespace tandem::test
