#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "kernels/table.h"

// Each operation of the table on made-up operands, for checking and timing it.
namespace tandem::detail::kernels {

struct Problem {
  std::int64_t rows;
  std::int64_t width;
  /// 0 to 3: which options the operation gets. 0 is how a training step calls it.
  int variant = 0;
  /// The elements by which tensors start past an aligned address.
  std::int64_t offset = 0;
};

/// Runs an operation on operands that it holds, and returns all that the operation wrote.
using Trial = std::function<Tensors(const Table&)>;

class Operands;

/// The dtypes for whose tables an operation is checked.
enum class Dtypes : std::uint8_t {
  kAll,
  /// fp32 and bf16.
  kOfState,
  /// With this and the next, a kernel gives the very bits of the reference.
  kBf16,
  kBf16WithFp8,
};

struct Operation {
  const char* name;
  Dtypes dtypes;
  void (*copy_entry)(Table& to, const Table& from);
  Trial (*make_trial)(Operands& operands, const Problem& problem);
  /// What it reads and writes in variant 0, in tensors of the problem's rows and width.
  double tensors_moved;
  /// In Llama 3 8B, or of what is timed in its place.
  std::int64_t typical_width;
  /// Only `expert_table_for` checks it.
  bool is_for_experts = false;

  bool runs_on(c10::Device device) const;
  bool takes(c10::Device device, at::ScalarType dtype) const;
  /// The widest that it takes.
  at::ScalarType first_dtype() const {
    return dtypes >= Dtypes::kBf16 ? at::kBFloat16 : at::kFloat;
  }
  /// The operands are the same at every call, and leave libtorch's generators alone.
  Trial trial(const Problem& problem, c10::Device device, at::ScalarType dtype) const;
  /// Throws unless the GPU's kernel gives what libtorch's operations do on the CPU in fp64, but for
  /// rounding; or, if it takes only bf16, exactly what they do in that.
  void check(const Problem& problem, c10::Device device, at::ScalarType dtype) const;
  /// The same on a few small problems that take each path of the kernel.
  void check(c10::Device device, at::ScalarType dtype) const;
};

std::span<const Operation> operations();

}  // namespace tandem::detail::kernels
