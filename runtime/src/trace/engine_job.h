#pragma once

#include <algorithm>

#include "cost/workload.h"
#include "tandem/engine.h"

namespace tandem::detail {

static_assert(EngineOptions().fp8_min_width == cost::kUsualFp8MinWidth &&
              EngineOptions().offload_chunk == cost::kUsualOffloadChunk);

/// What an engine's options say of a job on `ranks` ranks. The rest keeps its defaults.
inline cost::Job engine_job(const EngineOptions& options, int ranks) {
  return {.ranks = ranks,
          .shard_size = options.shard_size > 0 ? options.shard_size : ranks,
          .weight_buffers = std::min(options.weight_buffers, cost::kMostUnits),
          .width = options.compute_dtype == at::kFloat ? 4 : 2,
          .fp16 = options.compute_dtype == at::kHalf,
          .reduces_in_bf16 = options.reduce_dtype == at::kBFloat16,
          .overlaps = options.overlap,
          .fp8 = options.fp8,
          .fp8_min_width = options.fp8_min_width,
          .offloads = options.offload == Offload::kOptimizer,
          .offload_chunk = options.offload_chunk,
          .state_width = options.state_dtype == at::kFloat ? 4 : 2,
          .expert_size = options.expert_size};
}

}  // namespace tandem::detail
