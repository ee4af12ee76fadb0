#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/parameter.h"
#include "engine/watched_storage.h"

namespace tandem::detail {

/// Points a unit's parameters at a buffer, or at nothing.
///
/// The parameters are views of one storage that follows the buffer, and so are the views that
/// autograd saves or that a program keeps. While unbound, any use of these throws, and their
/// version is off by one, so that autograd refuses the saved views too.
class Binding {
 public:
  /// `bytes` come from the buffer. If the layout goes on with local segments that are in no buffer,
  /// `local` is their bytes.
  Binding(at::Device device, std::int64_t bytes, at::Tensor local = {});

  /// Drops the parameter's own memory and makes it a view of its slot. It starts unbound.
  ///
  /// One whose bytes there are FP8 is opaque: it keeps its dtype, and its version follows the
  /// others', but any use of its values throws, bound or not.
  void adopt(const Parameter& parameter);
  void set_opaque_error(const std::string& message) { opaque_.forbid_access(message); }
  /// The message that a use of an unbound parameter throws.
  void set_unbound_error(const std::string& message);

  void bind(const at::Tensor& buffer);
  void unbind();
  bool is_bound() const { return bound_; }
  /// The buffer, to be read. Throws if it is unbound.
  const at::Tensor& bound_bytes() const;
  /// A flag on the device: whether the weights have changed since `bind`. Undefined if they cannot
  /// have.
  at::Tensor changed() const;
  bool takes_checksums() const { return storage_.is_exposed() || local_storage_.is_exposed(); }
  /// While bound: forgets that the local segments have changed, as they do with their slices.
  void accept_local_writes();
  /// Makes autograd refuse every graph built so far.
  void invalidate_graphs();
  /// Lets the next call deliver its own gradients, instead of adding to an earlier call's.
  void reset_accumulators();

  /// The first parameter that the program has written to, moved or replaced.
  std::optional<std::size_t> first_modified() const;
  /// Makes the parameters views again, after an edit gave them other data.
  void restore();
  bool shares_memory_with(const at::Tensor& tensor) const {
    return storage_.backs(tensor) || local_storage_.backs(tensor) || opaque_.backs(tensor);
  }

 private:
  struct View {
    at::Tensor parameter;
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::int64_t offset;
    const WatchedStorage* storage;
  };

  std::int64_t version() const { return version_ + (bound_ ? 0 : 1); }
  void point(const View& view) const;
  void switch_to(bool bound);
  void forbid_access();

  WatchedStorage storage_;
  at::Tensor local_;
  WatchedStorage local_storage_;
  WatchedStorage opaque_;  // never points anywhere
  std::string unbound_error_;
  std::vector<View> views_;
  std::int64_t version_ = 0;
  bool bound_ = false;
};

/// The disjunction of two flags on the device, of which an undefined one is false.
at::Tensor either_flag(at::Tensor first, at::Tensor second);

/// Sets the version that autograd compares with the one it saved.
void set_version(const at::Tensor& tensor, std::int64_t version);

}  // namespace tandem::detail
