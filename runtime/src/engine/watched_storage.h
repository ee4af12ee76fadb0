#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include <cstdint>
#include <string>

namespace tandem::detail {

/// A storage that exposes the engine's memory to the user's tensors, and notices writes to it.
///
/// A write through data() or a pointer changes no version. But it asks the storage for a writable
/// pointer, and libtorch first calls back, to support copy-on-write. Only then does this take a
/// checksum, so a program that merely reads pays nothing. The pointer may be kept, so every later
/// `watch` takes one too.
class WatchedStorage final : private c10::Allocator {
 public:
  WatchedStorage(at::Device device, std::int64_t bytes);
  ~WatchedStorage() override;
  WatchedStorage(const WatchedStorage&) = delete;
  WatchedStorage& operator=(const WatchedStorage&) = delete;

  const c10::Storage& storage() const { return storage_; }
  /// The memory that it last pointed at. Access through this is not noticed.
  const at::Tensor& bytes() const { return bytes_; }
  bool backs(const at::Tensor& tensor) const;

  /// Points at the start of `memory`, and keeps it alive for as long as tensors use the storage.
  void point_to(const at::Tensor& memory);
  /// Makes any access throw `message`, until the next `point_to`.
  void forbid_access(const std::string& message);

  void watch();
  void stop_watching();
  /// Whether a writable pointer has been asked for while it was watching.
  bool is_exposed() const { return exposed_; }
  bool is_watching() const { return watching_; }
  /// A flag on the device: whether the memory has changed since `watch`. Undefined if it cannot
  /// have.
  at::Tensor changed() const;

 private:
  template <typename StorageImpl>
  void request_callback(StorageImpl& storage);
  void on_writable_access();
  c10::DataPtr pointer() const;

  // A copy-on-write storage makes its copy with these. Here the copy is the memory itself.
  c10::DataPtr allocate(std::size_t bytes) override;
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {}

  c10::Storage storage_;
  at::Tensor bytes_;
  c10::DataPtr other_reference_;  // without one, libtorch would need no copy
  at::Tensor checksum_;
  bool watching_ = false;
  bool exposed_ = false;
};

}  // namespace tandem::detail
