#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "tandem/detail/call.h"

// The hooks through which libtorch reports what happens to a unit's parameters and slices.
namespace tandem::detail {

/// From now on each parameter's gradient goes into the unit's open gradient buffer, and uses whose
/// result would silently differ from plain libtorch's throw. The hooks keep nothing alive.
void install_hooks(const std::shared_ptr<Unit>& unit, const std::weak_ptr<PassDriver>& driver);

/// The unit that has `tensor` as a parameter, in any engine. Empty if there is none.
UnitHandle handle_of(const at::Tensor& tensor);
inline std::shared_ptr<Unit> owner_of(const at::Tensor& tensor) { return handle_of(tensor).unit(); }

[[noreturn]] void throw_loss_on_slices();

}  // namespace tandem::detail
