#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/restore.h"
#include "checkpoint/snapshot.h"
#include "engine/state_dict.h"

// How each kind of thing is saved and restored. Every kind and key here is part of the format.
namespace tandem::detail {

/// One tracked object.
struct Entry {
  std::string kind;
  std::function<void(Snapshot&)> save;
  /// Plans the load; it changes nothing itself.
  std::function<void(Restore&)> restore;
  /// Compares what must not have changed, before any entry plans.
  std::function<void(Restore&)> compare = [](Restore&) {};
  /// An estimate of its tensors' bytes in this rank's snapshots, once training is under way.
  std::int64_t bytes = 0;
};

using NamedEngines = std::vector<std::pair<std::string, StateDict>>;

inline constexpr const char* kEngineKind = "engine";

inline std::string weight_key(const std::string& entry, const std::string& name) {
  return entry + "/weight/" + name;
}
inline std::string buffer_key(const std::string& entry, const std::string& name) {
  return entry + "/buffer/" + name;
}

/// The bytes that `tensor`, which is sharded like `slice`, takes in this rank's snapshot.
std::int64_t slice_bytes(const NamedSlice& slice, const at::Tensor& tensor);

Entry engine_entry(const std::string& name, StateDict engine);
/// Throws if its state is of an unknown kind, or its slices are not those of `engines`.
Entry optimizer_entry(const std::string& name, torch::optim::Optimizer& optimizer,
                      const NamedEngines& engines);
Entry scheduler_entry(const std::string& name, torch::optim::LRScheduler& scheduler);
Entry loader_entry(const std::string& name, DataLoader& loader);
Entry random_entry(const std::string& name, WorldState& world);
Entry text_entry(const std::string& name, std::string& text);
Entry tensor_entry(const std::string& name, const at::Tensor& tensor);
Entry slice_entry(const std::string& name, const at::Tensor& slice, const NamedParameter& parameter,
                  const NamedEngines& engines);

}  // namespace tandem::detail
