#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/stored.h"
#include "tandem/weights.h"

namespace tandem::detail {

/// Writes what `export_weights` would have for the engine that was tracked as `entry`, without MPI.
/// The checkpoint's attached files take the place of those in `options`. Frozen parameters are read
/// from `base_path`, or else from where the run imported them; there they may be in `base_parts`.
void export_checkpoint(StoredCheckpoint& checkpoint, const std::string& entry,
                       const std::filesystem::path& folder, ExportOptions options,
                       const std::filesystem::path& base_path = {},
                       const WeightParts& base_parts = {});

}  // namespace tandem::detail
