#pragma once

#include <gmock/gmock.h>
#include <torch/types.h>

#include <functional>
#include <string>

#include "support/tensor_memory.h"
#include "tandem/engine.h"
#include "tandem/tool.h"

// What the tests that compare the planner with the allocator share.
namespace tandem::test {

constexpr double kTolerance = 0.05;

/// The planner leaves workspaces to its overhead. oneDNN's, which it takes on processors that
/// multiply in bf16, come from the allocator and would outweigh the tensors of these tiny models.
class PlannedMemory : public testing::Test {
 protected:
  PlannedMemory() { at::globalContext().setUserEnabledMkldnn(false); }
  ~PlannedMemory() override { at::globalContext().setUserEnabledMkldnn(had_onednn_); }

 private:
  bool had_onednn_ = at::globalContext().userEnabledMkldnn();
};

inline double peak_of(const std::function<void()>& action) {
  return static_cast<double>(measure_tensors(action).peak);
}

inline EngineOptions options_for(const tool::PlanRequest& request) {
  const auto dtype = [](const std::string& name) {
    if (name == "bf16" || name == "fp8") return at::kBFloat16;
    return name == "fp16" ? at::kHalf : at::kFloat;
  };
  return {.compute_dtype = dtype(request.dtype),
          .max_grad_norm = 1,
          .initial_loss_scale = 1,
          .weight_buffers = request.weight_buffers,
          .shard_size = request.shard_size,
          .reduce_dtype = dtype(request.reduce_dtype),
          .offload = request.offload == "none" ? Offload::kNone : Offload::kOptimizer,
          .state_dtype = dtype(request.state_dtype),
          .fp8 = request.dtype == "fp8",
          .fp8_min_width = request.fp8_min_width.value_or(EngineOptions().fp8_min_width),
          .expert_size = request.expert_size};
}

}  // namespace tandem::test
