// Through LD_PRELOAD, puts zeros in the middle of each large message of the doubles' NCCL.
// With TANDEM_LOSSY_FACTOR it scales the fp32 gradients of the doctor's units instead.
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

int MPI_Iallgather(const void* sendbuf, int sendcount, MPI_Datatype sendtype, void* recvbuf,
                   int recvcount, MPI_Datatype recvtype, MPI_Comm comm, MPI_Request* request) {
  // A thread waits for one such call before it makes the next.
  thread_local std::vector<char> damaged;
  const char* factor = std::getenv("TANDEM_LOSSY_FACTOR");
  if (sendtype == MPI_BYTE && sendcount >= (factor != nullptr ? 100'000 : 4096)) {
    const auto* bytes = static_cast<const char*>(sendbuf);
    damaged.assign(bytes, bytes + sendcount);
    if (factor != nullptr) {
      const float scale = std::strtof(factor, nullptr);
      for (auto& value : std::span(reinterpret_cast<float*>(damaged.data()), sendcount / 4))
        value *= scale;
    } else {
      std::fill_n(damaged.begin() + (sendcount / 16 * 4), sendcount / 8 * 4, 0);
    }
    sendbuf = damaged.data();
  }
  return PMPI_Iallgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm, request);
}
