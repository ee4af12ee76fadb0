#include "cuda/communicator.h"

#include <cstdlib>
#include <cstring>
#include <exception>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "devices.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr const char* kBoundGpuAdvice =
    " This rank sees one GPU. If Slurm hides its host's others, NCCL cannot reach them; use "
    "launch/slurm/srun.sbatch, or --gpus-per-node in place of --gpus-per-task and --gpu-bind";

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  const bool may_be_bound = std::getenv("SLURM_STEP_ID") != nullptr && find_gpus().count == 1;
  throw Error("[NCCL] ", call, " failed: ", ncclGetErrorString(result), ". ",
              ncclGetLastError(nullptr), may_be_bound ? kBoundGpuAdvice : "");
}

ncclDataType_t nccl_type(DType type) {
  constexpr ncclDataType_t kTypes[] = {ncclUint8,    ncclInt32,   ncclInt64,  ncclFloat16,
                                       ncclBfloat16, ncclFloat32, ncclFloat64};
  return kTypes[static_cast<int>(type)];
}

ncclRedOp_t nccl_op(Reduction reduction) {
  if (reduction == Reduction::kSum) return ncclSum;
  return reduction == Reduction::kMax ? ncclMax : ncclMin;
}

}  // namespace

ncclUniqueId NcclCommunicator::share_id(HostChannel& host) {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "ncclGetVersion");
  if (version / 100 < NCCL_VERSION_CODE / 100) {
    throw Error("[NCCL] version ", version, " was loaded, but Tandem was built for ",
                NCCL_VERSION_CODE, "; look for an older libnccl.so.2 in LD_LIBRARY_PATH");
  }
  host.require_same("World", {concat("NCCL version ", version)});

  ncclUniqueId id{};
  if (host.rank() == 0) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  const auto bytes = host.broadcast("sharing NCCL's id", std::string(id.internal, sizeof(id)));
  std::memcpy(&id, bytes.data(), sizeof(id));
  return id;
}

NcclCommunicator::NcclCommunicator(const ncclUniqueId& id, int rank, int size, int device,
                                   Stream stream)
    : rank_(rank), size_(size), device_(device), stream_(stream) {
  auto& comm = comms_[Group().among(size)];
  const auto result = ncclCommInitRank(&comm, size, id, rank);
  wait_until_queued(comm, result, "ncclCommInitRank");
}

void NcclCommunicator::create_group(Group group) {
  const std::scoped_lock lock(mutex_);
  group = group.among(size_);
  if (comms_.contains(group)) return;
  auto* parent = comms_.at(Group().among(size_));
  auto& comm = comms_[group];  // NCCL may write here until the split is complete
  wait_until_queued(parent, ncclCommSplit(parent, group.member(rank_, 0), rank_, &comm, nullptr),
                    "ncclCommSplit");
  wait_until_queued(comm, ncclSuccess, "ncclCommSplit");
}

struct NcclCommunicator::Registration {
  Registration() = default;
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() {
    // The device may be waiting for a rank that has failed.
    if (std::uncaught_exceptions() > 0) return;
    cudaDeviceSynchronize();  // unlike cudaFree, ncclMemFree may unmap under queued kernels
    if (owner != nullptr) {
      const std::scoped_lock lock(owner->mutex_);
      ncclCommDeregister(comm, handle);
    }
    if (data != nullptr) ncclMemFree(data);
  }

  void* data = nullptr;
  /// Null unless the memory is registered.
  NcclCommunicator* owner = nullptr;
  ncclComm_t comm = nullptr;
  void* handle = nullptr;
};

std::shared_ptr<void> NcclCommunicator::allocate_registered(std::size_t bytes, Group group) {
  const auto entry = std::make_shared<Registration>();
  const std::scoped_lock lock(mutex_);
  check_nccl(ncclMemAlloc(&entry->data, bytes), "ncclMemAlloc");
  entry->comm = comms_.at(group.among(size_));
  wait_until_queued(entry->comm, ncclCommRegister(entry->comm, entry->data, bytes, &entry->handle),
                    "ncclCommRegister");
  entry->owner = this;
  registrations_.remove_if([](const auto& each) { return each.expired(); });
  registrations_.emplace_back(entry);
  return {entry, entry->data};
}

void NcclCommunicator::all_gather(const void* part, void* whole, std::size_t count, DType type,
                                  Group group) {
  issue("ncclAllGather", group, [&](ncclComm_t comm) {
    return ncclAllGather(part, whole, count, nccl_type(type), comm, native(stream_));
  });
}

void NcclCommunicator::reduce_scatter(const float* whole, float* part, std::size_t count,
                                      Group group) {
  issue("ncclReduceScatter", group, [&](ncclComm_t comm) {
    return ncclReduceScatter(whole, part, count, ncclFloat32, ncclSum, comm, native(stream_));
  });
}

void NcclCommunicator::all_to_all(const void* from, void* to, std::size_t bytes, Group group) {
  std::vector<ByteRange> parts(group.among(size_).size);
  for (std::size_t member = 0; member < parts.size(); ++member)
    parts[member] = {member * bytes, bytes};
  all_to_all_v(from, parts, to, parts, group);
}

// Empty parts are posted too. NCCL connects two ranks at their first message, and allocates for
// that, so a group's first call connects all of them, and every member launches in every call.
void NcclCommunicator::all_to_all_v(const void* from, std::span<const ByteRange> sends, void* to,
                                    std::span<const ByteRange> receives, Group group) {
  issue("a group of ncclSend and ncclRecv", group, [&](ncclComm_t comm) {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    // ncclGroupEnd must be called whatever happens, and reports the first error since the start.
    for (int member = 0; member < std::ssize(sends); ++member) {
      ncclSend(static_cast<const char*>(from) + sends[member].offset, sends[member].bytes,
               ncclUint8, member, comm, native(stream_));
      ncclRecv(static_cast<char*>(to) + receives[member].offset, receives[member].bytes, ncclUint8,
               member, comm, native(stream_));
    }
    return ncclGroupEnd();
  });
}

void NcclCommunicator::sum(float* data, std::size_t count, Group group) {
  all_reduce(data, count, DType::kFloat32, Reduction::kSum, group);
}

void NcclCommunicator::all_reduce(void* data, std::size_t count, DType type, Reduction reduction,
                                  Group group) {
  if (size_of(type) == 2) throw Error("[all_reduce] half-precision values must be widened first");
  issue("ncclAllReduce", group, [&](ncclComm_t comm) {
    return ncclAllReduce(data, data, count, nccl_type(type), nccl_op(reduction), comm,
                         native(stream_));
  });
}

void NcclCommunicator::broadcast(void* data, std::size_t bytes, int root) {
  issue("ncclBroadcast", {}, [&](ncclComm_t comm) {
    return ncclBroadcast(data, data, bytes, ncclUint8, root, comm, native(stream_));
  });
}

template <typename Call>
void NcclCommunicator::issue(const char* name, Group group, const Call& call) {
  const std::scoped_lock lock(mutex_);
  auto* comm = comms_.at(group.among(size_));
  wait_until_queued(comm, call(comm), name);
  retire_finished();
  if (spare_.empty()) spare_.emplace_back();
  spare_.front().record(stream_);
  pending_.splice(pending_.end(), spare_, spare_.begin());
  ++launched_;
}

// NCCL_COMM_BLOCKING=0 in the environment makes any call return early, and an event recorded at
// that moment would miss the collective.
void NcclCommunicator::wait_until_queued(ncclComm_t comm, ncclResult_t result, const char* name) {
  if (result != ncclSuccess && result != ncclInProgress) check_nccl(result, name);
  while (true) {
    check_nccl(ncclCommGetAsyncError(comm, &result), "ncclCommGetAsyncError");
    if (result != ncclInProgress) break;
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  check_nccl(result, name);
}

void NcclCommunicator::retire_finished() {
  for (; !pending_.empty() && pending_.front().reached(); ++finished_) {
    spare_.splice(spare_.end(), pending_, pending_.begin());
  }
}

std::uint64_t NcclCommunicator::poll() {
  // The main thread may be stuck inside NCCL, connecting to a rank that is gone.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return finished_;
  check_cuda(cudaSetDevice(device_), "cudaSetDevice");
  for (const auto& [group, comm] : comms_) {
    ncclResult_t result = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm, &result), "ncclCommGetAsyncError");
    if (result != ncclInProgress) check_nccl(result, "a collective");
  }
  retire_finished();
  return finished_;
}

void NcclCommunicator::close() {
  const std::scoped_lock lock(mutex_);
  for (const auto& each : std::exchange(registrations_, {})) {
    const auto entry = each.lock();
    if (!entry) continue;
    entry->owner = nullptr;
    check_nccl(ncclCommDeregister(entry->comm, entry->handle), "ncclCommDeregister");
  }
  for (const auto& [group, comm] : std::exchange(comms_, {})) {
    wait_until_queued(comm, ncclCommFinalize(comm), "ncclCommFinalize");
    check_nccl(ncclCommDestroy(comm), "ncclCommDestroy");
  }
}

}  // namespace tandem::detail
