#include <malloc.h>
#include <nccl.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <list>
#include <set>
#include <thread>
#include <utility>

#include "doubles/device_model.h"
#include "mpi_calls.h"

using namespace tandem::test::doubles;  // NOLINT(google-build-using-namespace)

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name
  tandem::detail::MpiComm group;
  /// By their ranks in the world.
  std::vector<int> members;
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

/// A collective, or a group of sends and receives.
struct Kernel {
  const char* name;
  std::array<std::size_t, 4> signature;
  std::vector<Range> sources;
  std::vector<Range> destinations;
  std::optional<std::ptrdiff_t> in_place;
  std::function<void()> run;
};

char* bytes_of(const Range& range) { return static_cast<char*>(const_cast<void*>(range.data)); }

bool overlap(const Range& a, const Range& b) {
  return std::max(bytes_of(a), bytes_of(b)) <
         std::min(bytes_of(a) + a.bytes, bytes_of(b) + b.bytes);
}

void check_and_poison(const Kernel& call, const Range& destination) {
  char* to = bytes_of(destination);
  const auto from = std::ranges::find_if(
      call.sources, [&](const Range& source) { return overlap(source, destination); });
  if (from != call.sources.end() && to - bytes_of(*from) != call.in_place)
    report_violation(std::string(call.name) + " has operands that overlap, but not in place");
  const auto overlaps = [&](const Range& other) { return overlap(other, destination); };
  if (std::ranges::count_if(call.destinations, overlaps) > 1)
    report_violation(std::string(call.name) + " has destinations that overlap");
  for (char* end = to + destination.bytes; to < end; ++to) {
    if (from == call.sources.end() || !overlap(*from, {to, 1, true})) *to = '\xff';
  }
}

void check_registration(ncclComm_t comm, const Kernel& call) {
  std::set<bool> answers;
  for (const auto* ranges : {&call.sources, &call.destinations}) {
    for (const auto& range : *ranges) {
      if (range.bytes == 0) continue;
      answers.insert(std::ranges::any_of(comm->registered,
                                         [&](const Range& each) { return overlap(each, range); }));
    }
  }
  if (answers.size() > 1)
    report_violation(std::string(call.name) +
                     " has one operand that is registered and one that is not");
}

/// Of all communicators, since they would wait for each other just the same.
Stream* last_stream = nullptr;

ncclResult_t launch(ncclComm_t comm, cudaStream_t handle, const Kernel& call) {
  auto lock = lock_model();
  if (should_fail(call.name)) return ncclSystemError;
  if (comm->deferred || comm->finalized) return ncclInvalidUsage;
  Stream& stream = use_stream(handle, call.name);
  if (std::exchange(comm->stream, &stream) != &stream && stream.id == 0)
    report_violation("a collective is on the compute stream");
  if (const auto* last = std::exchange(last_stream, &stream);
      last != nullptr && last != &stream && !last->queue.empty())
    report_violation(
        "collectives are under way on two streams, so ranks may run them in any order");
  check_registration(comm, call);
  if (const auto& hook = collective_hook()) hook(call.name, comm->members, stream.id);

  comm->deferred = [comm, &stream, call](Lock& held) {
    for (const auto& range : call.sources)
      touch(stream, range, std::string(call.name) + "'s source");
    for (const auto& range : call.destinations) {
      touch(stream, range, std::string(call.name) + "'s destination");
      check_and_poison(call, range);
    }
    enqueue(held, stream, [comm, call] {
      const auto all = from_all(comm, call.signature.data(), sizeof(call.signature));
      for (std::size_t at = 0; at < all.size(); at += sizeof(call.signature)) {
        if (std::memcmp(&all[at], all.data(), sizeof(call.signature)) == 0) continue;
        // NCCL would hang or corrupt memory. The watchdog has to say why.
        tandem::detail::poll_until([] { return false; });
      }
      call.run();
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

ncclResult_t issue(ncclComm_t comm, cudaStream_t handle, const Collective& call) {
  const auto run = [comm, call] { call.finish(from_all(comm, call.from.data, call.from.bytes)); };
  return launch(comm, handle,
                {call.name, call.signature, {call.from}, {call.to}, call.in_place, run});
}

/// What lies between ncclGroupStart and ncclGroupEnd. Only a whole exchange is modelled: a send and
/// a receive for each peer, in their order.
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
  if (peer != std::ssize(ranges))
    tandem::detail::abort_job("CUDA doubles: a group leaves out a peer, or has one twice");
  ranges.push_back(range);
  open_group->comm = comm;
  open_group->stream = stream;
  return ncclSuccess;
}

void send_and_receive(const Group& group) {
  const auto& members = group.comm->group;
  const std::size_t ranks = members.size();
  std::vector<std::size_t> sizes(ranks);
  std::ranges::transform(group.sends, sizes.begin(), &Range::bytes);
  const auto all = from_all(group.comm, sizes.data(), ranks * sizeof(std::size_t));
  const auto* sent = reinterpret_cast<const std::size_t*>(all.data()) + members.rank();
  std::vector<MPI_Request> requests(2 * ranks);
  for (int peer = 0; peer < members.size(); ++peer) {
    const auto& from = group.sends[peer];
    const auto& to = group.receives[peer];
    if (sent[peer * ranks] != to.bytes) {
      // NCCL would hang or corrupt memory. The watchdog may know why.
      std::this_thread::sleep_for(std::chrono::seconds(5));
      tandem::detail::abort_job("CUDA doubles: a send and its receive differ in length");
    }
    MPI_Irecv(bytes_of(to), static_cast<int>(to.bytes), MPI_BYTE, peer, 0, members.comm(),
              &requests[peer]);
    MPI_Isend(from.data, static_cast<int>(from.bytes), MPI_BYTE, peer, 0, members.comm(),
              &requests[ranks + peer]);
  }
  tandem::detail::await(requests);
}

ncclComm_t new_communicator(MPI_Comm parent) {
  auto* comm = new ncclComm{tandem::detail::MpiComm(parent)};
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const auto all = from_all(comm, &rank, sizeof(rank));
  comm->members.resize(comm->group.size());
  std::memcpy(comm->members.data(), all.data(), all.size());
  return comm;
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
  const auto run = [group] { send_and_receive(group); };
  return launch(group.comm, group.stream,
                {"ncclGroupEnd", {4}, group.sends, group.receives, std::nullopt, run});
}

ncclResult_t TANDEM_DOUBLE(ncclCommSplit)(ncclComm_t comm, int color, int key, ncclComm_t* part,
                                          ncclConfig_t* /*config*/) {
  if (const auto lock = lock_model(); last_stream != nullptr && !last_stream->queue.empty())
    report_violation("ncclCommSplit with work under way");
  MPI_Comm split = MPI_COMM_NULL;
  MPI_Comm_split(comm->group.comm(), color, key, &split);
  *part = new_communicator(split);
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
  *comm = new_communicator(MPI_COMM_WORLD);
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
