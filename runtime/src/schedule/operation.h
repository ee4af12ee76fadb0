#pragma once

#include <cstdint>

namespace tandem::detail {

/// The root has a weight buffer and a gradient buffer of its own. The other units take turns in the
/// weight buffers from 1 on, and in gradient buffers 1 and 2.
constexpr int kRootBuffer = 0;
constexpr int kGradientBuffers = 3;
/// Offloaded state passes through these in turn: one fills, one is updated and one empties.
constexpr int kOffloadBuffers = 3;

/// Uploads go from the host to the device, and downloads back.
enum class Lane : std::uint8_t { kCompute, kCommunication, kUpload, kDownload };
constexpr int kLanes = 4;

/// Each buffer has one event of each kind.
enum class Signal : std::uint8_t {
  kReady,       // a gather has filled the weight buffer
  kFree,        // compute is done with the weight buffer, and with the shard that is to be gathered
  kFilled,      // compute has written the gradient buffer
  kReduced,     // the reduction is done with the gradient buffer
  kUploaded,    // an upload has filled the offload buffer
  kUpdated,     // compute is done with the offload buffer
  kDownloaded,  // the host has what was in the offload buffer
};
constexpr int kSignals = 7;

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
    kWiden,          // copy a bf16 gradient shard into the gradient buffer, to be summed there
    kRoundSum,       // round that sum back into the gradient shard
    kUpload,         // copy a chunk of offloaded weights and state into the offload buffer
    kUpdateChunk,    // update it there, and cast its weights into the compute shard
    kDownload,       // copy it back
    kUpdate,         // the gradient shards have been read, and all shards or the unit's written
    kRefresh,        // cast the shard into the compute shard, but for what is in FP8
    kFindMaxima,     // find the largest values in this rank's slices of all FP8 matrices
    kShareMaxima,    // take their maxima over the ranks
    kQuantize,       // cast those slices into the compute shard, scaled by the maxima
    kRecord,
    kWait,
    kHostWait,  // the host waits for the event, and so do all lanes
  };

  Kind kind{};
  Lane lane = Lane::kCompute;
  int unit = -1;
  int buffer = -1;
  Signal signal{};
  /// Of a cast or gather: the buffer still holds this unit's frozen weights, which are left as they
  /// are. Of an update: it has written no frozen weight.
  bool keeps_frozen = false;
  /// Of an upload, a chunk's update or a download: which of the unit's chunks, from 0.
  int chunk = 0;

  bool operator==(const Operation&) const = default;
};

}  // namespace tandem::detail
