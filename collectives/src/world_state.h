#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <typeindex>
#include <vector>

#include "backend.h"
#include "cores.h"
#include "host_channel.h"
#include "journal.h"
#include "tandem/world.h"
#include "timeline.h"
#include "watchdog.h"

namespace tandem::detail {

constexpr const char* kBindingRemedy =
    "start it with launch/mpirun or mpirun --bind-to none, or give srun --cpus-per-task";

/// What a World is made of. Engines and loaders share it.
class WorldState {
 public:
  WorldState(MPI_Comm communicator, const WorldOptions& options);

  int rank() const { return host_.rank(); }
  int size() const { return host_.size(); }
  const Placement& placement() const { return placement_; }
  DeviceKind device_kind() const { return device_kind_; }
  bool has_fast_bf16() const { return has_fast_bf16_; }
  int threads() const { return threads_; }
  Seconds timeout() const { return timeout_; }
  bool is_open() const { return open_; }

  /// Such as "node7, GPU 3 (NVIDIA H100), cores 24-31, 8 thread(s)".
  std::string describe_rank() const;
  /// Whether this rank may run on one core only, though its host has more for each of its ranks.
  bool is_bound_to_one_core() const;

  Backend& backend() { return *backend_; }
  HostChannel& host() { return host_; }
  Timeline& timeline() { return timeline_; }

  /// Adds to the journal something that all ranks must do here, though it moves no data.
  void note(std::string_view operation) { journal_.add(operation); }
  /// Changes with each note, collective and exchange between the hosts.
  std::uint64_t journal_hash() const { return journal_.hash(); }
  /// Adds a collective to the journal and puts it under the timeout. Then issue exactly one.
  Communicator& collective(std::string_view operation);
  /// Must precede the first collective of a group. All ranks call it. It does nothing for a group
  /// that exists, as the world and single ranks do; otherwise it waits for the device.
  void create_group(Group group);
  /// Makes the host wait for `event`, under the timeout. Local.
  void await_event(std::string_view operation, Event& event);

  /// Pauses the timeout of all ranks while this one reads or writes files. Thread-safe.
  Watchdog::Pause pause_timeout() { return Watchdog::Pause(watchdog_); }

  /// This world's one `T`, made at the first call: state that users of the world share, and that
  /// this library need not know. For the main thread only.
  template <typename T>
  T& shared() {
    auto& slot = shared_[typeid(T)];
    if (!slot) slot = std::make_shared<T>();
    return *static_cast<T*>(slot.get());
  }

  /// Keeps memory that the communication stream may still be using until the world closes.
  void retire(std::shared_ptr<void> memory) { retired_.push_back(std::move(memory)); }

  /// Ends the world together with all other ranks.
  void close();
  /// Ends it alone. MPI may still point into this object, so it must never be destroyed.
  void abandon() noexcept;

 private:
  void open_device(MPI_Comm communicator, DeviceKind wanted);

  Journal journal_;
  Placement placement_;
  int threads_;
  Seconds timeout_;
  std::vector<std::shared_ptr<void>> retired_;
  std::unique_ptr<Backend> backend_;
  Watchdog watchdog_;
  HostChannel host_;
  DeviceKind device_kind_ = DeviceKind::kCpu;
  bool has_fast_bf16_ = false;
  bool open_ = true;
  std::set<Group> groups_;
  std::map<std::type_index, std::shared_ptr<void>> shared_;
  Timeline timeline_;
};

}  // namespace tandem::detail
