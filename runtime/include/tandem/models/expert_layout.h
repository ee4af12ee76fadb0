#pragma once

#include "tandem/models/token_folder.h"
#include "tandem/weights.h"

namespace tandem::models {

/// For `ExportOptions::parts` and `ImportOptions::parts`: a tensor for each matrix of each expert,
/// as transformers' `save_pretrained` writes them. It is empty unless the config.json among `files`
/// describes Qwen3-MoE or Mixtral. Without it, an export has the experts stacked. Local.
WeightParts separate_experts(const Texts& files);

}  // namespace tandem::models
