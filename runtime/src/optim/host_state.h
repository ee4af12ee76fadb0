#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

namespace tandem::detail {

/// The pinned memory of an optimizer's state for offloaded slices. A place is kept for as long as
/// the optimizer lives, so that a state that is reset or resumed takes no second one.
class HostState {
 public:
  /// One of a slice's state tensors, by its index in `state_names`.
  struct Request {
    at::Tensor slice;
    std::size_t index;
  };

  /// Allocates the places that are missing, after one check that all of them fit. Those of one
  /// index and one shard lie as their slices do, so that neighbours move in one copy.
  void reserve(std::vector<Request> requests);
  /// Allocates the place if need be. Unless `zeroed`, it holds what its last user left.
  at::Tensor take(const Request& request, bool zeroed);

 private:
  using Key = std::pair<const void*, std::size_t>;
  struct Place {
    at::Tensor slice;  // keeps the key's address from being used again
    at::Tensor memory;
    bool was_taken = false;
  };

  static Key key_of(const Request& request) {
    return {request.slice.unsafeGetTensorImpl(), request.index};
  }

  std::map<Key, Place> places_;
};

}  // namespace tandem::detail
