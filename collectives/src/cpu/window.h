#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace tandem::detail {

/// Memory of one rank that others on its host can map and read.
///
/// It is an anonymous file, which they open through /proc. Unlike MPI's shared windows it takes no
/// room in /dev/shm, which containers keep small, and freeing it is no collective.
class Window {
 public:
  /// How another process finds it.
  struct Address {
    std::int64_t process;
    std::int64_t file;
    std::uint64_t key;
    std::uint64_t bytes;
  };

  /// Falls back to private memory, which nobody can map, if the system refuses such a file.
  explicit Window(std::size_t bytes);
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  /// The size of this process's own windows, which no allocator counts.
  static std::int64_t live_bytes();

  std::byte* data() const { return own_.get(); }
  bool holds(const void* place) const;
  Address address() const { return address_; }

  /// Maps the windows of a group's members, among which this is number `own`. Returns false if one
  /// cannot be mapped or has another size.
  bool map(std::span<const Address> members, int own);
  /// Call it once all members have tried `map`. Unless all succeeded, the window stays private.
  void finish_mapping(bool all_mapped);
  bool is_mapping_done() const { return is_mapping_done_; }
  bool is_shared() const { return !members_.empty(); }
  /// What lies in the window of `member` where `place` lies in this one.
  template <typename T>
  const T* of(int member, const T* place) const {
    const auto offset = reinterpret_cast<const std::byte*>(place) - data();
    return reinterpret_cast<const T*>(members_[member].get() + offset);
  }

 private:
  using Mapping = std::shared_ptr<std::byte>;

  void close_file();

  Address address_;
  Mapping own_;
  std::vector<Mapping> members_;
  bool is_mapping_done_ = false;
};

}  // namespace tandem::detail
