#pragma once

#include <vector>

#include "tandem/batch.h"
#include "tandem/train/loss.h"

namespace tandem::detail {

/// On split sequences, gives losses by sample that have no weights a mask of the positions within
/// the rows. Throws if they have no positions: each rank would then count a whole sample for its
/// part. Any other loss stays as it is.
train::Loss without_split_padding(train::Loss loss, const std::vector<Batch>& batches);

}  // namespace tandem::detail
