#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Everything that leans on libtorch's storage and autograd internals is in this file's source.
namespace tandem::detail {

/// Points a unit's parameters at a buffer, or at nothing.
///
/// The parameters are views of one storage that follows the buffer, and so are the views that
/// autograd saves. While unbound, any use of a parameter throws, and its version is off by one, so
/// that autograd refuses the saved views too.
class Binding {
 public:
  Binding(at::Device device, std::int64_t bytes);

  /// Drops the parameter's own memory and makes it a view at `byte_start`. It starts unbound.
  void adopt(const at::Tensor& parameter, at::ScalarType dtype, std::int64_t byte_start);
  /// What a use of an unbound parameter throws.
  void set_refusal(const std::string& message);

  void bind(const at::Tensor& buffer);
  void unbind();
  /// The part of the latest buffer that holds the parameters.
  const at::Tensor& bytes() const { return bytes_; }
  /// Makes autograd refuse every graph built so far.
  void outdate();
  /// Lets the next call deliver its own gradients, instead of adding to an earlier call's.
  void reset_accumulators();

  /// The first parameter that something else has written, moved or replaced.
  std::optional<std::size_t> first_disturbed() const;
  /// Makes the parameters views again, after they were given other data on purpose.
  void restore();
  bool shares_memory_with(const at::Tensor& tensor) const;

 private:
  struct View {
    at::Tensor parameter;
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::int64_t offset;
  };

  const c10::Storage& storage() const { return bound_ ? present_ : absent_; }
  std::int64_t version() const { return version_ + (bound_ ? 0 : 1); }
  void point(const View& view) const;
  void switch_to(bool bound);

  c10::Storage present_;
  c10::Storage absent_;
  c10::Storage former_;  // what `absent_` was before the latest refusal was set
  at::Tensor bytes_;
  std::vector<View> views_;
  std::int64_t version_ = 0;
  bool bound_ = false;
};

/// A one-element tensor that any likely change of `bytes` changes.
at::Tensor checksum(const at::Tensor& bytes);

/// Sets the version that autograd compares with the one it saved.
void set_version(const at::Tensor& tensor, std::int64_t version);

}  // namespace tandem::detail
