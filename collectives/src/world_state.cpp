#include "world_state.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

#include "deadline.h"
#include "devices.h"
#include "host_name.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

int choose_threads(int wanted, int cores) {
  if (wanted > 0) return wanted;
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const auto from_environment = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
  return from_environment > 0 ? static_cast<int>(from_environment) : cores;
}

// By default glibc returns every large block to the system, which zeroes it again on the next use.
void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

// An empty list is how users and schedulers say that the GPUs are not ours.
bool gpus_are_hidden() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list != nullptr && (*list == '\0' || std::string_view(list) == "-1");
}

std::string as_ranges(const std::vector<int>& numbers) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += concat(first > 0 ? "," : "", numbers[first]);
    if (last > first) text += concat('-', numbers[last]);
  }
  return text;
}

void log_placement(WorldState& world) {
  const auto& placement = world.placement();
  const auto descriptions = world.host().all_gather("World", world.describe_rank());
  const auto bound = world.host().all_gather("World", world.is_bound_to_one_core() ? "1" : "");
  if (world.rank() != 0) return;
  // On one host this is seldom of interest.
  const auto say = placement.local_size < world.size() ? log::info : log::debug;
  for (int rank = 0; rank < world.size(); ++rank)
    say(concat("rank ", rank, ": ", descriptions[rank]));
  if (const auto first = std::ranges::find(bound, "1"); first != bound.end()) {
    log::warning(concat("[World] rank ", first - bound.begin(), " is bound to one core, which its ",
                        "compute, communication and loader threads must share; ", kBindingRemedy));
  }
}

}  // namespace

WorldState::WorldState(MPI_Comm communicator, const WorldOptions& options)
    : placement_(find_placement(communicator)),
      threads_(choose_threads(options.threads, placement_.cores)),
      timeout_(options.timeout),
      watchdog_(communicator, journal_, options.timeout),
      host_(communicator, journal_, watchdog_) {
  open_device(communicator, options.device);
  log_placement(*this);
  if (device_kind_ == DeviceKind::kCpu && options.keep_freed_memory) keep_freed_memory();
}

void WorldState::open_device(MPI_Comm communicator, DeviceKind wanted) {
  const Gpus gpus = wanted == DeviceKind::kCpu ? Gpus{} : find_gpus();
  device_kind_ = choose_device(wanted, gpus, !gpus_are_hidden() && has_nvidia_hardware());
  const bool cuda = device_kind_ == DeviceKind::kCuda;
  host_.require_same("World", {cuda ? "device cuda" : "device cpu"});
  backend_ = cuda ? make_cuda_backend(host_, journal_, watchdog_, placement_)
                  : make_cpu_backend(communicator);
  watchdog_.watch(&backend_->communicator());
  std::uint8_t lacks_bf16 = backend_->has_fast_bf16() ? 0 : 1;
  host_.merge_flags("World", {&lacks_bf16, 1});
  has_fast_bf16_ = lacks_bf16 == 0;
}

Communicator& WorldState::collective(std::string_view operation) {
  if (!open_) {
    throw Error("[", operation, "] the World has been destroyed; it must outlive what uses it");
  }
  watchdog_.expect(journal_.add(operation));
  return backend_->communicator();
}

void WorldState::create_group(Group group) {
  group = group.among(size());
  if (group.size == 1 || group.size == size() || groups_.contains(group)) return;
  const auto operation =
      concat("forming groups of ", group.size, " ranks, ", group.stride, " apart");
  host_.agree(operation);  // which refuses a world that has been destroyed
  backend_->drain();       // NCCL splits only a communicator that is idle
  host_.wait_in(operation, [&] { backend_->communicator().create_group(group); });
  groups_.insert(group);
}

void WorldState::await_event(std::string_view operation, Event& event) {
  const Watchdog::Wait wait(watchdog_, journal_.intern(operation), Watchdog::Awaited::kDevice);
  event.synchronize();
}

std::string WorldState::describe_rank() const {
  std::string device = backend_->device_name();
  if (device_kind_ == DeviceKind::kCuda) {
    // CUDA numbers only the GPUs that it is shown.
    const char* shown = std::getenv("CUDA_VISIBLE_DEVICES");
    device = concat("GPU ", backend_->device_index(), " (", device, ")");
    if (shown != nullptr) device += concat(" of CUDA_VISIBLE_DEVICES=", shown);
  }
  return concat(host_name(), ", ", device, ", cores ", as_ranges(allowed_cores()), ", ", threads_,
                " thread(s)");
}

bool WorldState::is_bound_to_one_core() const {
  const auto allowed = allowed_cores();
  std::set<std::string> cores;
  for (const int number : allowed) {
    auto siblings = std::to_string(number);
    std::ifstream(
        concat("/sys/devices/system/cpu/cpu", number, "/topology/thread_siblings_list")) >>
        siblings;
    cores.insert(siblings);
  }
  return cores.size() == 1 &&
         sysconf(_SC_NPROCESSORS_ONLN) > std::ssize(allowed) * placement_.local_size;
}

void WorldState::close() {
  host_.agree("the end of its World");
  backend_->drain();
  {
    const Watchdog::Wait wait(watchdog_, journal_.add("closing the communicator"));
    watchdog_.watch(nullptr);
    backend_->close();
  }
  open_ = false;
  const Deadline deadline(lenient(2 * timeout_), concat("rank ", rank()), "the World to close");
  watchdog_.close();
  host_.close();
  retired_.clear();
}

void WorldState::abandon() noexcept {
  open_ = false;
  watchdog_.abandon();
  backend_->abandon();
}

}  // namespace tandem::detail
