#include <malloc.h>
#include <nccl.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <list>
#include <utility>

#include "doubles/device_model.h"
#include "mpi_calls.h"

using namespace tandem::test::doubles;  // NOLINT(google-build-using-namespace)

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name
  tandem::detail::MpiComm group;
  /// With NCCL_COMM_BLOCKING=0, a call that is queued only after two polls.
  std::function<void(Lock&)> deferred;
  int polls_left = 0;
  Stream* stream = nullptr;
  bool finalized = false;
  std::list<Range> registered;
};

namespace {

constexpr char kId[] = "the double's unique id";
using Bytes = std::vector<char>;

std::size_t width_of(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclInt64 || type == ncclFloat64 ? 8 : 4;
}

// Every rank's `bytes` from `data`, one after the other.
Bytes from_all(ncclComm_t comm, const void* data, std::size_t bytes) {
  Bytes all(bytes * comm->group.size());
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(data, static_cast<int>(bytes), MPI_BYTE, all.data(), static_cast<int>(bytes),
                 MPI_BYTE, comm->group.comm(), &request);
  tandem::detail::await({&request, 1});
  return all;
}

template <typename T>
void reduce_as(const Bytes& all, std::size_t stride, std::size_t first, std::size_t count,
               ncclRedOp_t op, void* to) {
  const auto* values = reinterpret_cast<const T*>(all.data());
  for (std::size_t i = 0; i < count; ++i) {
    T result = values[first + i];
    for (std::size_t at = first + i + stride; at < all.size() / sizeof(T); at += stride) {
      if (op == ncclSum) result += values[at];
      if (op == ncclMax) result = std::max(result, values[at]);
      if (op == ncclMin) result = std::min(result, values[at]);
    }
    static_cast<T*>(to)[i] = result;
  }
}

auto* reducer(ncclDataType_t type) {
  switch (type) {
    case ncclUint8: return &reduce_as<std::uint8_t>;
    case ncclInt32: return &reduce_as<std::int32_t>;
    case ncclInt64: return &reduce_as<std::int64_t>;
    case ncclFloat64: return &reduce_as<double>;
    case ncclFloat32: return &reduce_as<float>;
    default: tandem::detail::abort_job("CUDA doubles: a half-precision sum rounds at every hop");
  }
}

struct Collective {
  const char* name;
  /// What all ranks must agree on.
  std::array<std::size_t, 4> signature;
  Range from;
  Range to;
  /// Where `to` must start, counted from `from`, if they overlap.
  std::ptrdiff_t in_place;
  /// Writes `to`, given every rank's `from`.
  std::function<void(const Bytes&)> finish;
};

void check_and_poison(const Collective& call) {
  const auto* from = static_cast<const char*>(call.from.data);
  auto* to = static_cast<char*>(const_cast<void*>(call.to.data));
  const bool overlap = from < to + call.to.bytes && to < from + call.from.bytes;
  if (overlap && to - from != call.in_place)
    report_violation(std::string(call.name) + " has operands that overlap, but not in place");
  for (std::size_t i = 0; i < call.to.bytes; ++i) {
    if (to + i < from || to + i >= from + call.from.bytes) to[i] = '\xff';
  }
}

ncclResult_t issue(ncclComm_t comm, cudaStream_t handle, const Collective& call) {
  auto lock = lock_model();
  if (should_fail(call.name)) return ncclSystemError;
  if (comm->deferred || comm->finalized) return ncclInvalidUsage;
  Stream& stream = use_stream(handle, call.name);
  if (std::exchange(comm->stream, &stream) != &stream && stream.id == 0)
    report_violation("a collective is on the compute stream");
  const auto is_registered = [&](const Range& range) {
    return std::ranges::any_of(comm->registered, [&](const Range& each) {
      return each.data <= range.data &&
             range.data < static_cast<const char*>(each.data) + each.bytes;
    });
  };
  if (is_registered(call.from) != is_registered(call.to))
    report_violation(std::string(call.name) +
                     " has one operand that is registered and one that is not");

  comm->deferred = [comm, &stream, call](Lock& held) {
    touch(stream, call.from, std::string(call.name) + "'s source");
    touch(stream, call.to, std::string(call.name) + "'s destination");
    check_and_poison(call);
    enqueue(held, stream, [comm, call] {
      const auto all = from_all(comm, call.signature.data(), sizeof(call.signature));
      for (std::size_t at = 0; at < all.size(); at += sizeof(call.signature)) {
        if (std::memcmp(&all[at], all.data(), sizeof(call.signature)) == 0) continue;
        // NCCL would hang or corrupt memory. The watchdog has to say why.
        tandem::detail::poll_until([] { return false; });
      }
      call.finish(from_all(comm, call.from.data, call.from.bytes));
    });
  };
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && *blocking == '0') {
    comm->polls_left = 2;
    return ncclInProgress;
  }
  std::exchange(comm->deferred, nullptr)(lock);
  return ncclSuccess;
}

/// What lies between ncclGroupStart and ncclGroupEnd. Only a whole exchange is modelled.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Range> sends;
  std::vector<Range> receives;
};
thread_local std::optional<Group> open_group;

ncclResult_t add_to_group(const Range& range, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (!open_group)
    tandem::detail::abort_job("CUDA doubles: a send or receive outside a group could hang");
  auto& ranges = range.writes ? open_group->receives : open_group->sends;
  const auto* first = static_cast<const char*>(ranges.empty() ? range.data : ranges.front().data);
  if (peer != std::ssize(ranges) || range.data != first + (peer * range.bytes))
    tandem::detail::abort_job("CUDA doubles: a group is no exchange of equal parts");
  ranges.push_back(range);
  open_group->comm = comm;
  open_group->stream = stream;
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t TANDEM_DOUBLE(ncclGroupStart)() {
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclSend)(const void* from, std::size_t count, ncclDataType_t type,
                                     int peer, ncclComm_t comm, cudaStream_t stream) {
  return add_to_group({from, count * width_of(type), false}, peer, comm, stream);
}

ncclResult_t TANDEM_DOUBLE(ncclRecv)(void* to, std::size_t count, ncclDataType_t type, int peer,
                                     ncclComm_t comm, cudaStream_t stream) {
  return add_to_group({to, count * width_of(type), true}, peer, comm, stream);
}

ncclResult_t TANDEM_DOUBLE(ncclGroupEnd)() {
  const auto group = std::exchange(open_group, std::nullopt).value_or(Group());
  if (group.comm == nullptr) return ncclInvalidUsage;
  const std::size_t ranks = group.comm->group.size();
  if (group.sends.size() != ranks || group.receives.size() != ranks) return ncclInvalidUsage;
  const auto bytes = group.sends[0].bytes;
  auto* to = static_cast<char*>(const_cast<void*>(group.receives[0].data));
  const auto finish = [=, rank = group.comm->group.rank()](const Bytes& all) {
    for (std::size_t peer = 0; peer < ranks; ++peer)
      std::copy_n(all.data() + (((peer * ranks) + rank) * bytes), bytes, to + (peer * bytes));
  };
  return issue(group.comm, group.stream,
               {"ncclGroupEnd",
                {4, bytes},
                {group.sends[0].data, ranks * bytes, false},
                {to, ranks * bytes, true},
                /*in_place=*/PTRDIFF_MAX,
                finish});
}

ncclResult_t TANDEM_DOUBLE(ncclCommSplit)(ncclComm_t comm, int color, int key, ncclComm_t* part,
                                          ncclConfig_t* /*config*/) {
  if (const auto lock = lock_model(); comm->stream != nullptr && !comm->stream->queue.empty())
    report_violation("ncclCommSplit with work under way");
  MPI_Comm split = MPI_COMM_NULL;
  MPI_Comm_split(comm->group.comm(), color, key, &split);
  *part = new ncclComm{tandem::detail::MpiComm(split)};
  MPI_Comm_free(&split);
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclMemAlloc)(void** data, std::size_t bytes) {
  *data = std::memset(std::aligned_alloc(4096, ((bytes / 4096) + 1) * 4096), 0xff, bytes);
  return ncclSuccess;
}

// It waits for no stream, so it is like a write by the host.
ncclResult_t TANDEM_DOUBLE(ncclMemFree)(void* data) {
  const auto lock = lock_model();
  const Range range{data, malloc_usable_size(data), true};
  Stream host{.id = -1, .clock = host_clock()};
  touch(host, range, "ncclMemFree");
  forget_accesses(range);
  std::free(data);
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclCommRegister)(ncclComm_t comm, void* data, std::size_t bytes,
                                             void** handle) {
  const auto lock = lock_model();
  *handle = &comm->registered.emplace_back(Range{data, bytes, true});
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclCommDeregister)(ncclComm_t comm, void* handle) {
  const auto lock = lock_model();
  if (comm->stream != nullptr && !comm->stream->queue.empty())
    report_violation("ncclCommDeregister with work under way");
  const auto removed = comm->registered.remove_if([&](Range& each) { return &each == handle; });
  return removed == 1 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t TANDEM_DOUBLE(ncclGetVersion)(int* version) {
  const auto lock = lock_model();
  *version = should_fail("ncclGetVersion") ? 21805 : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclGetUniqueId)(ncclUniqueId* id) {
  std::memcpy(id->internal, kId, sizeof(kId));
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclCommInitRank)(ncclComm_t* comm, int ranks, ncclUniqueId id,
                                             int rank) {
  *comm = new ncclComm{tandem::detail::MpiComm(MPI_COMM_WORLD)};
  const auto& group = (*comm)->group;
  const auto devices = from_all(*comm, &current_device(), 1);
  const bool valid = std::strcmp(id.internal, kId) == 0 && ranks == group.size() &&
                     rank == group.rank() && std::ranges::count(devices, devices[rank]) == 1;
  return valid ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t TANDEM_DOUBLE(ncclCommGetAsyncError)(ncclComm_t comm, ncclResult_t* state) {
  auto lock = lock_model();
  if (comm->deferred && --comm->polls_left == 0) std::exchange(comm->deferred, nullptr)(lock);
  *state = comm->deferred ? ncclInProgress : ncclSuccess;
  if (should_fail("ncclCommGetAsyncError")) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclCommFinalize)(ncclComm_t comm) {
  const auto lock = lock_model();
  if (comm->stream != nullptr && !comm->stream->queue.empty())
    report_violation("ncclCommFinalize with work under way");
  if (!comm->registered.empty())
    tandem::detail::abort_job("CUDA doubles: ncclCommFinalize with memory still registered");
  return std::exchange(comm->finalized, true) ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclCommDestroy)(ncclComm_t comm) {
  if (!comm->finalized || std::uncaught_exceptions() > 0) {
    tandem::detail::abort_job("CUDA doubles: this ncclCommDestroy could wait for ever");
  }
  comm->group.close();
  delete comm;
  return ncclSuccess;
}

ncclResult_t TANDEM_DOUBLE(ncclAllGather)(const void* from, void* to, std::size_t count,
                                          ncclDataType_t type, ncclComm_t comm,
                                          cudaStream_t stream) {
  const auto bytes = count * width_of(type);
  return issue(comm, stream,
               {"ncclAllGather",
                {0, count, type},
                {from, bytes, false},
                {to, bytes * comm->group.size(), true},
                -static_cast<std::ptrdiff_t>(bytes * comm->group.rank()),
                [to](const Bytes& all) { std::ranges::copy(all, static_cast<char*>(to)); }});
}

ncclResult_t TANDEM_DOUBLE(ncclReduceScatter)(const void* from, void* to, std::size_t count,
                                              ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                              cudaStream_t stream) {
  const auto whole = count * comm->group.size();
  const auto first = count * comm->group.rank();
  return issue(comm, stream,
               {"ncclReduceScatter",
                {1, count, type, op},
                {from, whole * width_of(type), false},
                {to, count * width_of(type), true},
                static_cast<std::ptrdiff_t>(first * width_of(type)),
                [=](const Bytes& all) { reducer(type)(all, whole, first, count, op, to); }});
}

ncclResult_t TANDEM_DOUBLE(ncclAllReduce)(const void* from, void* to, std::size_t count,
                                          ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                          cudaStream_t stream) {
  const auto bytes = count * width_of(type);
  return issue(comm, stream,
               {"ncclAllReduce",
                {2, count, type, op},
                {from, bytes, false},
                {to, bytes, true},
                0,
                [=](const Bytes& all) { reducer(type)(all, count, 0, count, op, to); }});
}

ncclResult_t TANDEM_DOUBLE(ncclBroadcast)(const void* from, void* to, std::size_t count,
                                          ncclDataType_t type, int root, ncclComm_t comm,
                                          cudaStream_t stream) {
  const auto bytes = count * width_of(type);
  return issue(comm, stream,
               {"ncclBroadcast",
                {3, count, type, static_cast<std::size_t>(root)},
                {from, bytes, false},
                {to, bytes, true},
                0,
                [=](const Bytes& all) {
                  std::copy_n(all.data() + (root * bytes), bytes, static_cast<char*>(to));
                }});
}

}  // extern "C"
