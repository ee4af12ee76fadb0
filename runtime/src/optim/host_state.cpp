#include "optim/host_state.h"

#include <algorithm>
#include <cstdint>

#include "device/host_memory.h"
#include "schedule/layout.h"

namespace tandem::detail {

void HostState::reserve(std::vector<Request> requests) {
  constexpr const char* kWhat = "optimizer state";
  std::erase_if(requests, [this](const Request& each) { return places_.contains(key_of(each)); });
  if (requests.empty()) return;
  std::ranges::sort(requests, {}, [](const Request& each) { return each.slice.storage_offset(); });

  const auto room = [](const at::Tensor& slice) { return round_up(slice.numel(), kAlignment); };
  std::map<Key, std::vector<at::Tensor>> blocks;
  std::int64_t bytes = 0;
  for (const auto& [slice, index] : requests) {
    blocks[{slice.storage().unsafeGetStorageImpl(), index}].push_back(slice);
    bytes += room(slice) * slice.element_size();
  }
  auto& memory = *HostMemory::owner_of(requests.front().slice);
  memory.require(bytes, kWhat);

  for (const auto& [key, slices] : blocks) {
    std::int64_t length = 0;
    for (const auto& slice : slices) length += room(slice);
    const auto block = memory.allocate(length, slices.front().scalar_type(), kWhat);
    std::int64_t start = 0;
    for (const auto& slice : slices) {
      places_[key_of({slice, key.second})] = {slice, block.narrow(0, start, slice.numel())};
      start += room(slice);
    }
  }
}

at::Tensor HostState::take(const Request& request, bool zeroed) {
  reserve({request});
  auto& place = places_.at(key_of(request));
  if (std::exchange(place.was_taken, true)) {
    HostMemory::owner_of(place.memory)->wait_for_readers();
    if (zeroed) place.memory.zero_();
  }
  return place.memory;
}

}  // namespace tandem::detail
