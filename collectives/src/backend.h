#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace tandem::detail {

enum class DType : std::uint8_t { kUInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };
enum class Reduction : std::uint8_t { kSum, kMax, kMin };

constexpr std::size_t size_of(DType type) {
  constexpr std::size_t kSizes[] = {1, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(type)];
}

/// A queue of work: a cudaStream_t, or on the CPU the worker thread. Null is CUDA's default stream,
/// or the calling thread.
struct Stream {
  void* handle = nullptr;
};

/// When a stream reached some point, by the host's clock. Asking waits until it has.
using Stamp = std::function<std::chrono::steady_clock::time_point()>;

/// Splits the ranks into groups of `size`, whose members lie `stride` apart. By default: the world.
struct Group {
  int stride = 1;
  int size = 0;

  /// The same, with a size of 0 replaced by `ranks`.
  Group among(int ranks) const { return {stride, size > 0 ? size : ranks}; }
  /// The number of `rank` in its group.
  int index(int rank) const { return rank / stride % size; }
  /// The rank of member `number` of the group of `rank`.
  int member(int rank, int number) const { return rank + ((number - index(rank)) * stride); }
  auto operator<=>(const Group&) const = default;
};

/// A part of a buffer.
struct ByteRange {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

/// Orders one stream after another.
class Event {
 public:
  virtual ~Event() = default;
  /// Marks the work queued on `stream` so far.
  virtual void record(Stream stream) = 0;
  /// Makes later work on `stream` wait for the latest `record`. Throws if there was none.
  virtual void block(Stream stream) = 0;
  /// Makes the host wait likewise.
  virtual void synchronize() = 0;
  /// Whether `synchronize` would return at once.
  virtual bool reached() const = 0;
};

/// Collectives, queued on the communication stream. Counts are elements per rank. Operands are
/// disjoint or in place: the part of member i of a group starts at `i * count` of the whole. All
/// ranks make each call, whatever their groups.
class Communicator {
 public:
  virtual ~Communicator() = default;
  /// Must precede the first use of a group, with the stream idle. It waits for the other ranks.
  virtual void create_group(Group group) = 0;
  /// Device memory that the group's collectives reach without staging it. Null if there is no
  /// such thing. It may outlive the communicator. All members allocate alike, and give a
  /// collective the same place in it.
  virtual std::shared_ptr<void> allocate_registered(std::size_t bytes, Group group) = 0;
  virtual void all_gather(const void* part, void* whole, std::size_t count, DType type,
                          Group group = {}) = 0;
  virtual void reduce_scatter(const float* whole, float* part, std::size_t count,
                              Group group = {}) = 0;
  /// Part i of `from` goes to member i, whose `to` has it as the sender's part. Not in place.
  virtual void all_to_all(const void* from, void* to, std::size_t bytes, Group group = {}) = 0;
  /// The same with a range for each member, which may be empty. What one member sends to another
  /// is as long as what that receives from it. The ranges need not outlive the call.
  virtual void all_to_all_v(const void* from, std::span<const ByteRange> sends, void* to,
                            std::span<const ByteRange> receives, Group group = {}) = 0;
  /// In place. All members get the very same bits.
  virtual void sum(float* data, std::size_t count, Group group) = 0;
  /// Takes no half-precision type: such sums would round at every hop.
  virtual void all_reduce(void* data, std::size_t count, DType type, Reduction reduction,
                          Group group = {}) = 0;
  virtual void broadcast(void* data, std::size_t bytes, int root) = 0;
  /// The number of collectives that have finished. Throws if one failed on its own. Thread-safe,
  /// and never blocks.
  virtual std::uint64_t poll() = 0;
  /// The number of those whose call has returned. Thread-safe, and never blocks.
  virtual std::uint64_t launched() const = 0;
};

/// One rank's device.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual int device_index() const = 0;
  virtual std::string device_name() const = 0;
  virtual bool has_fast_bf16() const = 0;
  /// Must precede other calls on each new thread.
  virtual void enter_thread() = 0;

  virtual Communicator& communicator() = 0;
  virtual Stream communication_stream() = 0;
  /// A stream for copies from the host.
  virtual Stream copy_stream() = 0;
  /// Streams for offloaded state, one to the device and one from it, so that both run at once.
  virtual Stream upload_stream() = 0;
  virtual Stream download_stream() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  /// Queues `function`, which must not use the device.
  virtual void call(Stream stream, std::function<void()> function) = 0;

  virtual Stamp stamp(Stream stream) = 0;
  /// Names the calling thread's work to the device's profiler, for as long as the result lives.
  virtual std::shared_ptr<void> name_range(const char* kind, const std::string& name) = 0;

  /// Host memory that `copy` can read and write asynchronously.
  virtual std::shared_ptr<void> allocate_pinned(std::size_t bytes) = 0;
  /// Queues a copy between pinned and device memory, in either direction.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;

  /// Waits until the communication stream is idle.
  virtual void drain() = 0;
  /// Ends communication cleanly. All ranks call it, after `drain`.
  virtual void close() = 0;
  /// Ends communication without waiting for other ranks.
  virtual void abandon() noexcept = 0;
};

/// What CUDA can reach from this process.
struct Gpus {
  int count = 0;
  /// Why there is none.
  std::string problem;
};
Gpus find_gpus();

}  // namespace tandem::detail
