#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "mpi_calls.h"

namespace tandem::detail {

/// Lets a background thread of each rank report to that of rank 0. Neither the journal nor the
/// timeout covers it.
class SideChannel {
 public:
  using Decide = std::function<std::string(const std::vector<std::string>&)>;

  explicit SideChannel(MPI_Comm parent) : mpi_(parent) {}

  /// Gathers and then broadcasts: rank 0 passes every rank's report to `decide`, which must not
  /// throw. All get its answer.
  std::string consult(std::string report, const Decide& decide);

  /// Makes `consult` throw, from any thread. MPI may then still point into this object, so it must
  /// never be destroyed.
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }
  /// All ranks call it.
  void close() { mpi_.close(); }

 private:
  void complete(int status, const char* call);

  MpiComm mpi_;
  std::atomic<bool> cancelled_ = false;
  MPI_Request request_ = MPI_REQUEST_NULL;
  int length_ = 0;
  std::string text_;
  std::vector<int> lengths_;
  std::vector<int> starts_;
  std::string joined_;
};

}  // namespace tandem::detail
