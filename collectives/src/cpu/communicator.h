#pragma once

#include <atomic>
#include <vector>

#include "backend.h"
#include "cpu/worker.h"
#include "mpi_calls.h"

namespace tandem::detail {

/// Collectives over MPI, run by the worker.
///
/// Gather and reduce are direct exchanges in chunks, since MPI's own nonblocking reduce-scatter
/// allocates twice its input. Scratch memory is one chunk, and sums are made in a fixed order.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm parent, Worker& worker);

  void all_gather(const void* part, void* whole, std::size_t count, DType type) override;
  void reduce_scatter(const float* whole, float* part, std::size_t count) override;
  void all_reduce(void* data, std::size_t count, DType type, Reduction reduction) override;
  void broadcast(void* data, std::size_t bytes, int root) override;
  std::uint64_t poll() override { return finished_; }

  void close() { group_.close(); }

 private:
  void submit(std::function<void()> collective);
  /// The rank `distance` places on in the ring; negative distances go back.
  int peer(int distance) const;
  /// Starts to send, in messages of at most `chunk` bytes.
  void send(int rank, const void* from, std::size_t bytes, std::size_t chunk);
  /// Receives one message.
  void receive(int rank, void* to, std::size_t bytes);
  void finish_sends();
  void finish(std::span<MPI_Request> requests);

  MpiGroup group_;
  Worker& worker_;
  std::vector<float> scratch_;
  std::vector<MPI_Request> sends_;
  std::atomic<std::uint64_t> finished_ = 0;
};

}  // namespace tandem::detail
