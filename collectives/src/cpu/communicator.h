#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "backend.h"
#include "cores.h"
#include "cpu/window.h"
#include "cpu/worker.h"
#include "mpi_calls.h"

namespace tandem::detail {

/// Collectives over MPI, run by the worker.
///
/// Gather and reduce are direct exchanges in chunks, since MPI's own nonblocking reduce-scatter
/// allocates twice its input. Scratch memory is one batch of chunks, and sums are made in a fixed
/// order.
///
/// Receives are posted right after the sends, before MPI is polled. Otherwise the answer that lets
/// a peer send would queue behind this rank's own data, and a link would carry one way at a time.
///
/// A group on one host reads operands that lie in windows straight from each other, between two
/// barriers. The sums are the same, bit for bit.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm parent, Worker& worker);

  void create_group(Group /*group*/) override {}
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
  std::uint64_t poll() override { return finished_; }
  std::uint64_t launched() const override { return launched_; }

  void close() { mpi_.close(); }

 private:
  /// Set in a size that no data follows, since that is read from a window.
  static constexpr std::uint64_t kInWindow = std::uint64_t{1} << 63U;

  void submit(std::function<void()> collective);
  /// A group as this rank sees it, with a whole of `total` split into parts of `part` or fewer.
  struct Ring {
    /// The member `distance` places on; negative distances go back.
    int at(int distance) const { return (group.index(rank) + group.size + distance) % group.size; }
    int rank_at(int distance) const { return group.member(rank, at(distance)); }
    std::size_t start(int member) const { return std::min(total, member * part); }
    std::size_t length(int member) const { return start(member + 1) - start(member); }

    Group group;
    int rank;
    std::size_t part;
    std::size_t total;
  };
  Ring ring(Group group, std::size_t part, std::size_t total = SIZE_MAX) const;
  using Source = std::function<std::span<const std::byte>(int)>;
  using Target = std::function<std::span<std::byte>(int)>;
  /// Sends each member what `source` gives for it, and receives what `target` gives for it.
  void exchange(const Ring& ring, const Source& source, const Target& target);
  /// The same, into each member's part of `whole`.
  void exchange_parts(const Ring& ring, const Source& source, std::byte* whole);
  /// An all-reduce in a group, of what fits into the scratch memory.
  void reduce_batch(Group group, std::span<std::byte> data, DType type, Reduction reduction);
  void reduce_parts(const Ring& ring, const float* whole, float* part);

  /// The window that was made for `group` and holds `place`, if any.
  std::shared_ptr<Window> find_window(const void* place, Group group) const;
  /// Whether all members can read each other's `window`. Its first use finds that out.
  bool is_shared(Window* window, Group group);
  /// Runs `read` while all members are in a collective on parts of as many bytes.
  void between_barriers(const Ring& ring, const std::function<void()>& read);
  /// Copies each other member's part of `whole` from the place in its window that `source` gives.
  void read_parts(const Ring& ring, const Window& window,
                  const std::function<const std::byte*(int)>& source, std::byte* whole);
  void read_sums(const Ring& ring, const Window& window, const float* whole, float* part);

  /// Starts to send the size that `rank` checks with `expect_size`.
  void send_size(int rank, std::uint64_t bytes);
  /// Starts to send the size, then the data in messages of at most `chunk` bytes.
  void send(int rank, const void* from, std::size_t bytes, std::size_t chunk);
  /// Starts to receive one message of data.
  MPI_Request receive(int rank, void* to, std::size_t bytes);
  /// Waits for the size of a `send`, and throws unless it is `bytes`.
  void expect_size(int rank, std::size_t bytes);
  /// Receives a `send` of at most a batch of floats, and adds them to `so_far`.
  void add_received(int rank, std::span<const float> so_far, float* sum);
  void finish_pending();
  /// Polls seldom while compute is busy. Returns false as soon as compute waits for the result.
  bool finish_in_background(std::span<MPI_Request> requests);
  void finish(std::span<MPI_Request> requests);

  MpiComm mpi_;
  Worker& worker_;
  Placement placement_;
  std::vector<std::pair<Group, std::weak_ptr<Window>>> windows_;
  /// Pauses between polls grow with the time since this.
  Clock::time_point pace_start_;
  std::unique_ptr<float[]> scratch_;
  std::vector<MPI_Request> pending_;
  std::deque<std::uint64_t> sizes_;
  std::atomic<std::uint64_t> launched_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
};

}  // namespace tandem::detail
