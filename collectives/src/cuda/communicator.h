#pragma once

#include <nccl.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "cuda/handles.h"
#include "host_channel.h"

namespace tandem::detail {

/// Collectives over NCCL, in its blocking mode: a stall is left to the watchdog, which ends the
/// process. The destructor does not touch NCCL, whose clean-up waits for other ranks.
class NcclCommunicator final : public Communicator {
 public:
  /// The id that all ranks pass to the constructor. All ranks call it.
  static ncclUniqueId share_id(HostChannel& host);

  NcclCommunicator(const ncclUniqueId& id, int rank, int size, int device, Stream stream);

  void create_group(Group group) override;
  std::shared_ptr<void> allocate_registered(std::size_t bytes, Group group) override;
  void all_gather(const void* part, void* whole, std::size_t count, DType type,
                  Group group) override;
  void reduce_scatter(const float* whole, float* part, std::size_t count, Group group) override;
  void all_to_all(const void* from, void* to, std::size_t bytes, Group group) override;
  void all_to_all_v(const void* from, std::span<const ByteRange> sends, void* to,
                    std::span<const ByteRange> receives, Group group) override;
  void sum(float* data, std::size_t count, Group group) override;
  void all_reduce(void* data, std::size_t count, DType type, Reduction reduction,
                  Group group) override;
  void broadcast(void* data, std::size_t bytes, int root) override;
  std::uint64_t poll() override;
  std::uint64_t launched() const override { return launched_; }

  /// All ranks call it, with the stream idle.
  void close();

 private:
  struct Registration;

  template <typename Call>
  void issue(const char* name, Group group, const Call& call);
  /// Checks a call's result, once NCCL has finished queueing it.
  void wait_until_queued(ncclComm_t comm, ncclResult_t result, const char* name);
  void retire_finished();

  const int rank_;
  const int size_;
  const int device_;
  const Stream stream_;
  std::mutex mutex_;  // one thread at a time inside NCCL, and the lists
  // All on the one stream, so that their kernels never wait for each other.
  std::map<Group, ncclComm_t> comms_;
  std::list<CudaEvent> pending_;  // one after each collective under way
  std::list<CudaEvent> spare_;
  std::atomic<std::uint64_t> launched_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::list<std::weak_ptr<Registration>> registrations_;
};

}  // namespace tandem::detail
