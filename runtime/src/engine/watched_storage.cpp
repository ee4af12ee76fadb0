#include "engine/watched_storage.h"

#include <ATen/ATen.h>
#include <c10/core/impl/COWDeleter.h>

#include <memory>

namespace tandem::detail {
namespace {

// libtorch 2.10 can make a storage throw on access, but has no call that undoes it. An explicit
// instantiation may name the private flag.
bool& throws_on_access(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Flag>
struct ThrowFlag {
  friend bool& throws_on_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct ThrowFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

// In 64 bits: doubling 512 floats, or negating two, would leave a sum in 32 as it was.
at::Tensor checksum(const at::Tensor& bytes) { return bytes.view(at::kLong).sum(); }

void release_storage(void* owner) { delete static_cast<c10::Storage*>(owner); }

template <typename StorageImpl>
void cancel_callback(StorageImpl& storage) {
  if constexpr (requires { storage.clear_materializer(); }) storage.clear_materializer();
  storage.set_allocator(nullptr);
}

}  // namespace

WatchedStorage::WatchedStorage(at::Device device, std::int64_t bytes)
    : storage_(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device)) {}

WatchedStorage::~WatchedStorage() { stop_watching(); }

// `is_alias_of` would look at the data, which may throw.
bool WatchedStorage::backs(const at::Tensor& tensor) const {
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == storage_.unsafeGetStorageImpl();
}

c10::DataPtr WatchedStorage::pointer() const {
  return {bytes_.data_ptr(), new c10::Storage(bytes_.storage()), release_storage, bytes_.device()};
}

void WatchedStorage::point_to(const at::Tensor& memory) {
  stop_watching();
  bytes_ = memory.view(at::kByte).narrow(0, 0, static_cast<std::int64_t>(storage_.nbytes()));
  throws_on_access(*storage_.unsafeGetStorageImpl()) = false;
  storage_.set_data_ptr_noswap(pointer());
}

void WatchedStorage::forbid_access(const std::string& message) {
  stop_watching();
  storage_.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

template <typename StorageImpl>
void WatchedStorage::request_callback(StorageImpl& storage) {
  storage.set_allocator(this);
  if constexpr (requires { storage.clear_materializer(); }) {
    storage.set_materializer([](c10::StorageImpl* accessed) {
      static_cast<WatchedStorage*>(accessed->allocator())->on_writable_access();
    });
  } else {
    namespace cow = c10::impl::cow;
    auto* shared = new cow::COWDeleterContext(std::unique_ptr<void, c10::DeleterFnPtr>(
        new c10::Storage(bytes_.storage()), release_storage));
    const auto reference = [&] {
      return c10::DataPtr(bytes_.data_ptr(), shared, cow::cow_deleter, bytes_.device());
    };
    shared->increment_refcount();
    other_reference_ = reference();
    storage.set_data_ptr_noswap(reference());
  }
}

void WatchedStorage::watch() {
  stop_watching();
  watching_ = true;
  if (storage_.nbytes() == 0) return;
  if (exposed_) {
    checksum_ = checksum(bytes_);
  } else {
    request_callback(*storage_.unsafeGetStorageImpl());
  }
}

void WatchedStorage::stop_watching() {
  if (!watching_) return;
  watching_ = false;
  cancel_callback(*storage_.unsafeGetStorageImpl());
  storage_.set_data_ptr_noswap(pointer());
  other_reference_.clear();
  checksum_.reset();
}

void WatchedStorage::on_writable_access() {
  exposed_ = true;
  checksum_ = checksum(bytes_);
}

c10::DataPtr WatchedStorage::allocate(std::size_t /*bytes*/) {
  on_writable_access();
  return pointer();
}

at::Tensor WatchedStorage::changed() const {
  return checksum_.defined() ? checksum(bytes_) != checksum_ : at::Tensor();
}

}  // namespace tandem::detail
