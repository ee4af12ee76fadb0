#include "cpu/communicator.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

// A chunk is summed while the next ones arrive.
constexpr std::size_t kChunkFloats = 1 << 18;
// What is received at once, and so the size of the scratch memory.
constexpr std::size_t kBatchFloats = 8 * kChunkFloats;
// Well below the range of MPI's int counts.
constexpr std::size_t kMessageBytes = 1 << 26;
// MPI's all-reduce allocates as much as it is given.
constexpr std::size_t kAllReduceBytes = 1 << 22;
constexpr int kSizeTag = 0;

template <typename Function>
void in_chunks(std::size_t count, std::size_t chunk, const Function& function) {
  for (std::size_t start = 0; start < count; start += chunk) {
    function(start, std::min(chunk, count - start));
  }
}

// A message matches only a receive of its own length: some of Open MPI's transports would write a
// longer one past the end.
int tag_for(std::size_t bytes) {
  static const int kLargest = [] {
    int* bound = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found);
    return found != 0 ? *bound : 32767;
  }();
  return kSizeTag + 1 + static_cast<int>(bytes % (kLargest - 2));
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
    : mpi_(parent),
      worker_(worker),
      placement_(find_placement(mpi_.comm())),
      scratch_(std::make_unique_for_overwrite<float[]>(kBatchFloats)) {}

MpiCommunicator::Ring MpiCommunicator::ring(Group group, std::size_t part,
                                            std::size_t total) const {
  return {group.among(mpi_.size()), mpi_.rank(), part, total};
}

void MpiCommunicator::exchange(const Ring& ring, const Source& source, const Target& target) {
  for (int distance = 1; distance < ring.group.size; ++distance) {
    const auto theirs = source(ring.at(distance));
    send(ring.rank_at(distance), theirs.data(), theirs.size(), kMessageBytes);
  }
  for (int distance = 1; distance < ring.group.size; ++distance) {
    const auto place = target(ring.at(-distance));
    in_chunks(place.size(), kMessageBytes, [&](std::size_t start, std::size_t length) {
      pending_.push_back(receive(ring.rank_at(-distance), place.data() + start, length));
    });
  }
  const auto own = source(ring.at(0));
  auto* place = target(ring.at(0)).data();
  if (place != own.data() && !own.empty()) std::memcpy(place, own.data(), own.size());
  for (int distance = 1; distance < ring.group.size; ++distance)
    expect_size(ring.rank_at(-distance), target(ring.at(-distance)).size());
  finish_pending();
}

void MpiCommunicator::exchange_parts(const Ring& ring, const Source& source, std::byte* whole) {
  exchange(ring, source,
           [&](int member) { return std::span(whole + ring.start(member), ring.length(member)); });
}

void MpiCommunicator::reduce_parts(const Ring& ring, const float* whole, float* part) {
  const float* own = whole + ring.start(ring.at(0));
  const auto count = ring.length(ring.at(0));
  if (ring.group.size == 1 && own != part) std::copy_n(own, count, part);
  for (int distance = 1; distance < ring.group.size; ++distance) {
    const std::span theirs(whole + ring.start(ring.at(distance)), ring.length(ring.at(distance)));
    const float* so_far = distance == 1 ? own : part;
    in_chunks(ring.part, kBatchFloats, [&](std::size_t batch, std::size_t batch_length) {
      const auto within = [&](std::size_t length) {
        return std::min(length - std::min(length, batch), batch_length);
      };
      const auto sent = theirs.subspan(std::min(batch, theirs.size()), within(theirs.size()));
      send(ring.rank_at(distance), sent.data(), sent.size_bytes(), kChunkFloats * sizeof(float));
      const auto start = std::min(batch, count);
      add_received(ring.rank_at(-distance), {so_far + start, within(count)}, part + start);
      finish_pending();
    });
  }
}

void MpiCommunicator::all_gather(const void* part, void* whole, std::size_t count, DType type,
                                 Group group) {
  const std::span own(static_cast<const std::byte*>(part), count * size_of(type));
  submit([=, this, window = find_window(whole, group)] {
    const auto members = ring(group, own.size());
    auto* bytes = static_cast<std::byte*>(whole);
    if (!is_shared(window.get(), group))
      return exchange_parts(members, [own](int) { return own; }, bytes);
    const auto place = [&](int member) { return bytes + members.start(member); };
    if (place(members.at(0)) != own.data())
      std::copy_n(own.data(), own.size(), place(members.at(0)));
    read_parts(members, *window, place, bytes);
  });
}

void MpiCommunicator::reduce_scatter(const float* whole, float* part, std::size_t count,
                                     Group group) {
  submit([=, this, window = find_window(whole, group)] {
    if (!is_shared(window.get(), group)) return reduce_parts(ring(group, count), whole, part);
    read_sums(ring(group, count), *window, whole, part);
  });
}

void MpiCommunicator::all_to_all(const void* from, void* to, std::size_t bytes, Group group) {
  const auto source = [=](int member) {
    return std::span(static_cast<const std::byte*>(from) + (member * bytes), bytes);
  };
  submit([=, this, window = find_window(from, group)] {
    const auto members = ring(group, bytes);
    auto* whole = static_cast<std::byte*>(to);
    if (!is_shared(window.get(), group)) return exchange_parts(members, source, whole);
    const auto own = source(members.at(0));
    std::copy_n(own.data(), bytes, whole + members.start(members.at(0)));
    read_parts(members, *window, [&](int) { return own.data(); }, whole);
  });
}

// Always in messages: members give a window's readers no common place.
void MpiCommunicator::all_to_all_v(const void* from, std::span<const ByteRange> sends, void* to,
                                   std::span<const ByteRange> receives, Group group) {
  const auto ranges_of = []<typename Byte>(Byte* data, std::span<const ByteRange> ranges) {
    return [data, kept = std::vector(ranges.begin(), ranges.end())](int member) {
      return std::span(data + kept[member].offset, kept[member].bytes);
    };
  };
  submit([this, group, source = ranges_of(static_cast<const std::byte*>(from), sends),
          target = ranges_of(static_cast<std::byte*>(to), receives)] {
    exchange(ring(group, 0), source, target);
  });
}

// Each member sums one part and hands it to the others.
void MpiCommunicator::sum(float* data, std::size_t count, Group group) {
  submit([=, this] {
    const auto members = group.among(mpi_.size()).size;
    const auto floats = ring(group, (count + members - 1) / members, count);
    const std::span own(data + floats.start(floats.at(0)), floats.length(floats.at(0)));
    reduce_parts(floats, data, own.data());
    exchange_parts(
        ring(group, floats.part * sizeof(float), count * sizeof(float)),
        [own](int) { return std::as_bytes(own); }, reinterpret_cast<std::byte*>(data));
  });
}

// Each member reduces one part, from the last member's values down, and hands it to the others.
void MpiCommunicator::reduce_batch(Group group, std::span<std::byte> data, DType type,
                                   Reduction reduction) {
  const auto width = size_of(type);
  const auto part = ((data.size() / width) + group.size - 1) / group.size * width;
  const auto parts = ring(group, part, data.size());
  const auto part_of = [&](int member) {
    return data.subspan(parts.start(member), parts.length(member));
  };
  const auto own = part_of(parts.at(0));
  const auto copy_from = [&](int member) {
    return std::span(reinterpret_cast<std::byte*>(scratch_.get()) + (member * part), own.size());
  };
  exchange(parts, part_of, copy_from);
  const auto result = copy_from(group.size - 1);
  for (int member = group.size - 2; member >= 0; --member) {
    check_mpi(
        MPI_Reduce_local(copy_from(member).data(), result.data(),
                         static_cast<int>(own.size() / width), mpi_type(type), mpi_op(reduction)),
        "MPI_Reduce_local");
  }
  exchange(parts, [&](int) { return result; }, part_of);
}

void MpiCommunicator::all_reduce(void* data, std::size_t count, DType type, Reduction reduction,
                                 Group group) {
  static_assert(2 * kAllReduceBytes <= kBatchFloats * sizeof(float));  // parts are rounded up
  submit([=, this, group = group.among(mpi_.size()), element = mpi_type(type)] {
    const auto width = size_of(type);
    in_chunks(count, kAllReduceBytes / width, [&](std::size_t start, std::size_t length) {
      const std::span batch(static_cast<std::byte*>(data) + (start * width), length * width);
      if (group.size < mpi_.size()) return reduce_batch(group, batch, type, reduction);
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, batch.data(), static_cast<int>(length), element,
                               mpi_op(reduction), mpi_.comm(), &request),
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
                           MPI_BYTE, root, mpi_.comm(), &request),
                "MPI_Ibcast");
      finish({&request, 1});
    });
  });
}

void MpiCommunicator::submit(std::function<void()> collective) {
  worker_.submit([this, collective = std::move(collective)] {
    pace_start_ = Clock::now();
    collective();
    ++finished_;
  });
  ++launched_;
}

void MpiCommunicator::send_size(int rank, std::uint64_t bytes) {
  check_mpi(MPI_Isend(&sizes_.emplace_back(bytes), 1, MPI_UINT64_T, rank, kSizeTag, mpi_.comm(),
                      &pending_.emplace_back()),
            "MPI_Isend");
}

void MpiCommunicator::send(int rank, const void* from, std::size_t bytes, std::size_t chunk) {
  send_size(rank, bytes);
  in_chunks(bytes, chunk, [&](std::size_t start, std::size_t length) {
    check_mpi(MPI_Isend(static_cast<const std::byte*>(from) + start, static_cast<int>(length),
                        MPI_BYTE, rank, tag_for(length), mpi_.comm(), &pending_.emplace_back()),
              "MPI_Isend");
  });
}

MPI_Request MpiCommunicator::receive(int rank, void* to, std::size_t bytes) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(
      MPI_Irecv(to, static_cast<int>(bytes), MPI_BYTE, rank, tag_for(bytes), mpi_.comm(), &request),
      "MPI_Irecv");
  return request;
}

void MpiCommunicator::expect_size(int rank, std::size_t bytes) {
  auto& sent = sizes_.emplace_back();
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Irecv(&sent, 1, MPI_UINT64_T, rank, kSizeTag, mpi_.comm(), &request), "MPI_Irecv");
  finish({&request, 1});
  if (sent == bytes) return;
  // The ranks went different ways. Leave the watchdogs time to say where.
  const auto deadline = Clock::now() + std::chrono::seconds(5);
  poll_until([&] { return Clock::now() > deadline; }, [this] { return worker_.stopping(); });
  const auto describe = [](std::uint64_t size) {
    return concat(size & ~kInWindow, (size & kInWindow) != 0 ? " shared bytes" : " bytes");
  };
  throw Error("[World] rank ", rank, " sent ", describe(sent), " where ", describe(bytes),
              " were due: the ranks are in different collectives");
}

void MpiCommunicator::add_received(int rank, std::span<const float> so_far, float* sum) {
  std::array<MPI_Request, kBatchFloats / kChunkFloats> requests{};
  in_chunks(so_far.size(), kChunkFloats, [&](std::size_t start, std::size_t length) {
    requests[start / kChunkFloats] = receive(rank, &scratch_[start], length * sizeof(float));
  });
  expect_size(rank, so_far.size_bytes());
  in_chunks(so_far.size(), kChunkFloats, [&](std::size_t start, std::size_t length) {
    finish({&requests[start / kChunkFloats], 1});
    const auto chunk = so_far.subspan(start, length);
    std::transform(chunk.begin(), chunk.end(), &scratch_[start], sum + start, std::plus<>());
  });
}

void MpiCommunicator::finish_pending() {
  finish(pending_);
  pending_.clear();
  sizes_.clear();
}

// Each poll interrupts compute, and the network moves data between polls as well.
bool MpiCommunicator::finish_in_background(std::span<MPI_Request> requests) {
  using namespace std::chrono_literals;
  Clock::duration pause = {};
  do {
    const auto before = Clock::now();
    if (await(requests, [] { return true; })) return true;
    const auto after = Clock::now();
    // A poll that has this much to move is what limits the rate.
    if (pause > 0ms && after - before > pause / 2) pace_start_ += (after - pace_start_) / 2;
    pause = std::clamp<Clock::duration>((after - pace_start_) / 4, 200us, 4ms);
  } while (worker_.sleep_unless_awaited(pause));
  return false;
}

void MpiCommunicator::finish(std::span<MPI_Request> requests) {
  // Only the network moves data between polls; shared memory does not.
  if (placement_.local_size == 1 && finish_in_background(requests)) return;
  if (!await(requests, [this] { return worker_.stopping(); }))
    throw Error("[World] a collective was cancelled, since this rank is stopping");
}

}  // namespace tandem::detail
