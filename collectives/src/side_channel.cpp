#include "side_channel.h"

#include <numeric>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {

std::string SideChannel::consult(std::string report, const Decide& decide) {
  const auto comm = mpi_.comm();
  text_ = std::move(report);
  length_ = static_cast<int>(text_.size());
  lengths_.assign(mpi_.size(), 0);
  complete(MPI_Igather(&length_, 1, MPI_INT, lengths_.data(), 1, MPI_INT, 0, comm, &request_),
           "MPI_Igather");
  starts_.resize(lengths_.size());
  std::exclusive_scan(lengths_.begin(), lengths_.end(), starts_.begin(), 0);
  joined_.resize(starts_.back() + lengths_.back());
  complete(MPI_Igatherv(text_.data(), length_, MPI_BYTE, joined_.data(), lengths_.data(),
                        starts_.data(), MPI_BYTE, 0, comm, &request_),
           "MPI_Igatherv");
  if (mpi_.rank() == 0) {
    std::vector<std::string> reports(mpi_.size());
    for (int i = 0; i < mpi_.size(); ++i) reports[i] = joined_.substr(starts_[i], lengths_[i]);
    text_ = decide(reports);
    length_ = static_cast<int>(text_.size());
  }
  complete(MPI_Ibcast(&length_, 1, MPI_INT, 0, comm, &request_), "MPI_Ibcast");
  text_.resize(length_);
  complete(MPI_Ibcast(text_.data(), length_, MPI_BYTE, 0, comm, &request_), "MPI_Ibcast");
  return text_;
}

void SideChannel::complete(int status, const char* call) {
  check_mpi(status, call);
  if (!await({&request_, 1}, [this] { return cancelled(); })) throw Error("it was cancelled");
}

}  // namespace tandem::detail
