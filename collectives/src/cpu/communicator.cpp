#include "cpu/communicator.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

// A chunk to be summed stays in the cache between its arrival and the sum.
constexpr std::size_t kScratchFloats = 1 << 17;
// Bounds the messages that a peer has to queue.
constexpr std::size_t kWindowFloats = 64 * kScratchFloats;
// Well below the range of MPI's int counts.
constexpr std::size_t kMessageBytes = 1 << 26;
// MPI's all-reduce allocates as much as it is given.
constexpr std::size_t kAllReduceBytes = 1 << 22;

template <typename Function>
void in_chunks(std::size_t count, std::size_t chunk, const Function& function) {
  for (std::size_t start = 0; start < count; start += chunk) {
    function(start, std::min(chunk, count - start));
  }
}

MPI_Datatype mpi_type(DType type) {
  switch (type) {
    case DType::kUInt8: return MPI_UINT8_T;
    case DType::kInt32: return MPI_INT32_T;
    case DType::kInt64: return MPI_INT64_T;
    case DType::kFloat32: return MPI_FLOAT;
    case DType::kFloat64: return MPI_DOUBLE;
    default: throw Error("[all_reduce] half-precision values must be widened first");
  }
}

MPI_Op mpi_op(Reduction reduction) {
  if (reduction == Reduction::kSum) return MPI_SUM;
  return reduction == Reduction::kMax ? MPI_MAX : MPI_MIN;
}

}  // namespace

MpiCommunicator::MpiCommunicator(MPI_Comm parent, Worker& worker)
    : group_(parent), worker_(worker), scratch_(kScratchFloats) {}

void MpiCommunicator::all_gather(const void* part, void* whole, std::size_t count, DType type) {
  submit([this, part, all = static_cast<std::byte*>(whole), bytes = count * size_of(type)] {
    for (int distance = 1; distance < group_.size(); ++distance) {
      send(peer(distance), part, bytes, kMessageBytes);
    }
    auto* own = all + (group_.rank() * bytes);
    if (own != part && bytes > 0) std::memcpy(own, part, bytes);
    for (int distance = 1; distance < group_.size(); ++distance) {
      const int source = peer(-distance);
      in_chunks(bytes, kMessageBytes, [&](std::size_t start, std::size_t length) {
        receive(source, all + (source * bytes) + start, length);
      });
    }
    finish_sends();
  });
}

void MpiCommunicator::reduce_scatter(const float* whole, float* part, std::size_t count) {
  submit([this, whole, part, count] {
    const float* own = whole + (group_.rank() * count);
    if (group_.size() == 1 && own != part) std::copy_n(own, count, part);
    for (int distance = 1; distance < group_.size(); ++distance) {
      const float* theirs = whole + (peer(distance) * count);
      const float* so_far = distance == 1 ? own : part;
      in_chunks(count, kWindowFloats, [&](std::size_t window, std::size_t window_length) {
        send(peer(distance), theirs + window, window_length * sizeof(float),
             kScratchFloats * sizeof(float));
        in_chunks(window_length, kScratchFloats, [&](std::size_t offset, std::size_t length) {
          receive(peer(-distance), scratch_.data(), length * sizeof(float));
          const auto start = window + offset;
          std::transform(so_far + start, so_far + start + length, scratch_.data(), part + start,
                         std::plus<>());
        });
        finish_sends();
      });
    }
  });
}

void MpiCommunicator::all_reduce(void* data, std::size_t count, DType type, Reduction reduction) {
  submit([this, data, count, reduction, element = mpi_type(type), width = size_of(type)] {
    in_chunks(count, kAllReduceBytes / width, [&](std::size_t start, std::size_t length) {
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, static_cast<std::byte*>(data) + (start * width),
                               static_cast<int>(length), element, mpi_op(reduction), group_.comm(),
                               &request),
                "MPI_Iallreduce");
      finish({&request, 1});
    });
  });
}

void MpiCommunicator::broadcast(void* data, std::size_t bytes, int root) {
  submit([this, data, bytes, root] {
    in_chunks(bytes, kMessageBytes, [&](std::size_t start, std::size_t length) {
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Ibcast(static_cast<std::byte*>(data) + start, static_cast<int>(length),
                           MPI_BYTE, root, group_.comm(), &request),
                "MPI_Ibcast");
      finish({&request, 1});
    });
  });
}

void MpiCommunicator::submit(std::function<void()> collective) {
  worker_.submit([this, collective = std::move(collective)] {
    collective();
    ++finished_;
  });
}

int MpiCommunicator::peer(int distance) const {
  return (group_.rank() + group_.size() + distance) % group_.size();
}

void MpiCommunicator::send(int rank, const void* from, std::size_t bytes, std::size_t chunk) {
  in_chunks(bytes, chunk, [&](std::size_t start, std::size_t length) {
    check_mpi(MPI_Isend(static_cast<const std::byte*>(from) + start, static_cast<int>(length),
                        MPI_BYTE, rank, 0, group_.comm(), &sends_.emplace_back()),
              "MPI_Isend");
  });
}

void MpiCommunicator::receive(int rank, void* to, std::size_t bytes) {
  // Look at the size before receiving: a longer message would be written past the end by some of
  // Open MPI's transports.
  MPI_Message message = MPI_MESSAGE_NULL;
  MPI_Status status;
  const auto arrived = [&] {
    int found = 0;
    check_mpi(MPI_Improbe(rank, 0, group_.comm(), &found, &message, &status), "MPI_Improbe");
    return found != 0;
  };
  if (!poll_until(arrived, [this] { return worker_.stopping(); })) throw Error("[World] abandoned");
  int sent = 0;
  MPI_Get_count(&status, MPI_BYTE, &sent);
  if (std::cmp_not_equal(sent, bytes)) {
    // The ranks went different ways. Leave the watchdogs time to say where.
    const auto deadline = Clock::now() + std::chrono::seconds(5);
    poll_until([&] { return Clock::now() > deadline; }, [this] { return worker_.stopping(); });
    throw Error("[World] rank ", rank, " sent ", sent, " bytes where ", bytes,
                " were due: the ranks are in different collectives");
  }
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Imrecv(to, sent, MPI_BYTE, &message, &request), "MPI_Imrecv");
  finish({&request, 1});
}

void MpiCommunicator::finish_sends() {
  finish(sends_);
  sends_.clear();
}

void MpiCommunicator::finish(std::span<MPI_Request> requests) {
  if (!await(requests, [this] { return worker_.stopping(); })) throw Error("[World] abandoned");
}

}  // namespace tandem::detail
