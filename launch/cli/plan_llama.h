#pragma once

#include <cstdint>

#include "config.h"
#include "cost/workload.h"

namespace tandem::cli {

struct MicroBatch {
  std::int64_t sequences = 1;
  std::int64_t seq_len = 1;
  /// Bytes per element of the compute dtype.
  int width = 4;
  /// Whose kernels run; they save different tensors.
  bool cuda = false;
  /// Whether the root already has gradients from an earlier one.
  bool accumulates = false;
  /// How many go through a layer before any enters the next.
  double together = 1;
  bool plain_layers = false;
  bool fp16 = false;
};

/// What tandem-lm's model and loss compute and allocate. Throws if the model is absurdly large.
detail::Workload llama_workload(const llama::Config& config, const MicroBatch& batch);

}  // namespace tandem::cli
