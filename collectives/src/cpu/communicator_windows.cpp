// The part of MpiCommunicator that reads other ranks' memory instead of their messages.
#include <algorithm>
#include <functional>

#include "cpu/communicator.h"
#include "tandem/log.h"

namespace tandem::detail {

std::shared_ptr<void> MpiCommunicator::allocate_registered(std::size_t bytes, Group group) {
  const auto members = ring(group, 0);
  const auto& hosts = placement_.hosts;
  if (members.group.size == 1) return nullptr;
  for (int distance = 1; distance < members.group.size; ++distance) {
    if (hosts[members.rank_at(distance)] != hosts[members.rank]) return nullptr;
  }
  const auto window = std::make_shared<Window>(bytes);
  std::erase_if(windows_, [](const auto& each) { return each.second.expired(); });
  windows_.emplace_back(members.group, window);
  return {window, window->data()};
}

std::shared_ptr<Window> MpiCommunicator::find_window(const void* place, Group group) const {
  for (const auto& [owner, weak] : windows_) {
    auto window = weak.lock();
    if (window && owner == group.among(mpi_.size()) && window->holds(place)) return window;
  }
  return nullptr;
}

bool MpiCommunicator::is_shared(Window* window, Group group) {
  if (window == nullptr || window->is_mapping_done())
    return window != nullptr && window->is_shared();
  const auto from_all = [&]<typename T>(const T& own) {
    const auto members = ring(group, sizeof(T));
    std::vector<T> all(members.group.size);
    exchange_parts(
        members, [&](int) { return std::as_bytes(std::span(&own, 1)); },
        reinterpret_cast<std::byte*>(all.data()));
    return all;
  };
  const bool maps = window->map(from_all(window->address()), ring(group, 0).at(0));
  const auto mapped = from_all(static_cast<char>(maps));
  window->finish_mapping(std::ranges::count(mapped, 0) == 0);
  if (!window->is_shared())
    log::debug("[World] a buffer cannot be shared on this host; it travels in messages");
  return window->is_shared();
}

void MpiCommunicator::between_barriers(const Ring& ring, const std::function<void()>& read) {
  const auto barrier = [&] {
    __sync_synchronize();  // MPI orders only its own memory
    for (int distance = 1; distance < ring.group.size; ++distance)
      send_size(ring.rank_at(distance), kInWindow | ring.part);
    for (int distance = 1; distance < ring.group.size; ++distance)
      expect_size(ring.rank_at(-distance), kInWindow | ring.part);
    finish_pending();
    __sync_synchronize();
  };
  barrier();
  read();
  barrier();
}

void MpiCommunicator::read_parts(const Ring& ring, const Window& window,
                                 const std::function<const std::byte*(int)>& source,
                                 std::byte* whole) {
  between_barriers(ring, [&] {
    for (int distance = 1; distance < ring.group.size; ++distance) {
      const int member = ring.at(-distance);
      std::copy_n(window.of(member, source(member)), ring.part, whole + ring.start(member));
    }
  });
}

void MpiCommunicator::read_sums(const Ring& ring, const Window& window, const float* whole,
                                float* part) {
  // A piece of the sum stays in the cache while all members are added to it.
  constexpr std::size_t kPiece = 1 << 12;
  const float* own = whole + ring.start(ring.at(0));
  between_barriers(this->ring(ring.group, ring.part * sizeof(float)), [&] {
    for (std::size_t start = 0; start < ring.part; start += kPiece) {
      const auto length = std::min(kPiece, ring.part - start);
      for (int distance = 1; distance < ring.group.size; ++distance) {
        const float* so_far = (distance == 1 ? own : part) + start;
        std::transform(so_far, so_far + length, window.of(ring.at(-distance), own + start),
                       part + start, std::plus<>());
      }
    }
  });
}

}  // namespace tandem::detail
