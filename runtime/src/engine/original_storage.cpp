#include "engine/original_storage.h"

#include <algorithm>

#include "tandem/error.h"

namespace tandem::detail {

void OriginalStorage::add(const std::vector<Parameter>& parameters) {
  for (const auto& parameter : parameters) {
    const auto& tensor = parameter.tensor;
    if (!tensor.has_storage() || tensor.numel() == 0) continue;
    const auto& storage = tensor.storage();
    auto& memory =
        memories_.try_emplace(storage.unsafeGetStorageImpl(), Memory{storage.getWeakStorageImpl()})
            .first->second;
    memory.sharded_bytes += tensor.nbytes();
    memory.parameters.push_back(tensor);
    memory.counter = tensor.unsafeGetTensorImpl()->version_counter();
    memory.version = memory.counter.enabled() ? memory.counter.current_version() : 0;
  }
}

void OriginalStorage::set_names(const std::vector<Parameter*>& parameters) {
  // A storage that also holds other tensors must stay usable.
  std::erase_if(memories_, [](const auto& entry) {
    const auto storage = entry.second.storage.lock();
    return !storage || entry.second.sharded_bytes < storage->nbytes();
  });
  for (auto& [storage, memory] : memories_) {
    for (const auto* parameter : parameters) {
      if (parameter->tensor.is_same(memory.parameters.front())) memory.name = parameter->name();
    }
  }
}

void OriginalStorage::check() const {
  for (const auto& [storage, memory] : memories_) {
    if (!memory.counter.enabled() || memory.counter.current_version() == memory.version) continue;
    throw Error("[Engine] a view of '", memory.name,
                "' from before shard or attach was written to, and the change would be lost. "
                "Initialise weights before those calls, and change them later inside engine.edit");
  }
}

void OriginalStorage::invalidate(Changed changed) {
  std::erase_if(memories_, [changed](const auto& entry) {
    const Memory& memory = entry.second;
    const auto is_trained = [](const at::Tensor& parameter) { return parameter.requires_grad(); };
    if (changed == kTrained && std::ranges::none_of(memory.parameters, is_trained)) return false;
    const auto storage = memory.storage.lock();
    if (!storage) return true;
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
        concat("[Engine] this tensor shared the memory of '", memory.name,
               "' before shard or attach, and has not followed its changes. Take views of weights "
               "anew in forward; to keep the starting values, clone them"));
    return true;
  });
}

}  // namespace tandem::detail
