#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "journal.h"
#include "mpi_calls.h"
#include "side_channel.h"
#include "watchdog.h"

namespace tandem::detail {

/// Small exchanges between the hosts' main threads; they do not involve the device.
///
/// All ranks make every call. Each call first checks that all ranks have made the same operations
/// so far, this one included, and otherwise throws the first difference on all of them.
class HostChannel {
 public:
  HostChannel(MPI_Comm parent, Journal& journal, Watchdog& watchdog);

  int rank() const { return mpi_.rank(); }
  int size() const { return mpi_.size(); }
  /// Whether that check has failed. The world cannot be used after that.
  bool diverged() const { return diverged_; }

  /// Only that check, which makes it a barrier.
  void agree(std::string_view operation);
  /// Every rank's text, by rank.
  std::vector<std::string> all_gather(std::string_view operation, const std::string& text);
  /// Rank 0's text.
  std::string broadcast(std::string_view operation, std::string text);
  /// The bitwise or over all ranks, in place.
  void merge_flags(std::string_view operation, std::span<std::uint8_t> flags);
  /// Throws on all ranks, naming the first line that differs from rank 0's, unless none does.
  void require_same(std::string_view operation, const std::vector<std::string>& lines);

  /// Runs `work`, which is local, and returns the cause of its failure on the lowest rank that had
  /// one, or nothing.
  std::string first_failure(std::string_view operation, const std::function<void()>& work);
  /// The same, but throws that cause on all ranks.
  void all_or_none(std::string_view operation, const std::function<void()>& work);
  /// Runs `wait`, which waits for other ranks in its own way, under the timeout.
  void wait_in(std::string_view operation, const std::function<void()>& wait);
  std::unique_ptr<SideChannel> open_side_channel(std::string_view operation);

  void close() { mpi_.close(); }

 private:
  const std::string& begin(std::string_view operation);
  bool same_everywhere(std::uint64_t value);
  std::vector<std::string> gather_texts(const std::string& text);
  std::string broadcast_text(std::string text);
  /// The `text` of the lowest rank that has one.
  std::string first_nonempty(const std::string& text);

  MpiComm mpi_;
  Journal& journal_;
  Watchdog& watchdog_;
  bool diverged_ = false;
};

}  // namespace tandem::detail
