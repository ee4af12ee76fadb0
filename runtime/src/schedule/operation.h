#pragma once

#include <cstdint>

namespace tandem::detail {

/// The root has a weight buffer and a gradient buffer of its own. The other units take turns in the
/// weight buffers from 1 on, and in gradient buffers 1 and 2.
constexpr int kRootBuffer = 0;
constexpr int kGradientBuffers = 3;

enum class Lane : std::uint8_t { kCompute, kCommunication };

/// Each buffer has one event of each kind.
enum class Signal : std::uint8_t {
  kReady,    // a gather has filled the weight buffer
  kFree,     // compute is done with the weight buffer, and with the shard that is to be gathered
  kFilled,   // compute has written the gradient buffer
  kReduced,  // the reduction is done with the gradient buffer
};
constexpr int kSignals = 4;

/// One thing for the engine to do.
struct Operation {
  enum class Kind : std::uint8_t {
    kCast,           // convert the shard into this rank's part of the weight buffer
    kGather,         // fill the weight buffer from all ranks' cast parts, or else their shards
    kBind,           // from here on, compute reads the weight buffer
    kUnbind,         // up to here
    kOpen,           // from here on, compute writes the gradient buffer
    kClose,          // up to here, and zeroes what got no gradient
    kPack,           // round the gradient buffer into its bf16 copy, which is then sent
    kReduce,         // sum the gradient buffer over ranks, into this rank's part of it
    kReduceToShard,  // the same, but straight into the gradient shard
    kStore,          // copy this rank's part of the gradient buffer to the gradient shard
    kAccumulate,     // add it instead
    kSumReplicas,    // sum the gradient shard over the groups of hybrid sharding
    kUpdate,         // compute has read the gradient shards and written the shards
    kRecord,
    kWait,
  };

  Kind kind{};
  Lane lane = Lane::kCompute;
  int unit = -1;
  int buffer = -1;
  Signal signal{};
  /// Of a cast or gather: the buffer still holds this unit's frozen weights, which are left as they
  /// are. Of an update: it has written no frozen weight.
  bool keeps_frozen = false;

  bool operator==(const Operation&) const = default;
};

}  // namespace tandem::detail
