#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/parameter.h"

namespace tandem::detail {

/// What `freeze`, `allow_fp8`, `mark_experts` and their like have been told of a parameter. It is a
/// hook only so that the tensor carries it, and frees it.
struct Declaration : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& /*tensor*/) override {}

  bool frozen = false;
  std::optional<Adapter> adapter;
  bool experts = false;
  /// The rows of each of the matrices that it joins; empty if it is one.
  std::vector<std::int64_t> joined_rows;
  bool is_embedding = false;
  Fp8Mark fp8_mark;
  /// Whether an engine holds it in FP8.
  bool in_fp8 = false;
};

/// Null if there is none.
Declaration* declaration_of(const at::Tensor& tensor);
/// Makes one if need be. Throws, naming `call` and `what`, unless `tensor` is a floating-point
/// parameter that no engine has.
Declaration& declaration_for(const char* call, const at::Tensor& tensor, const std::string& what);

}  // namespace tandem::detail
