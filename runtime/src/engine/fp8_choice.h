#pragma once

#include <cstdint>
#include <vector>

#include "engine/parameter.h"
#include "tandem/engine.h"

namespace tandem::detail {

/// Sets `in_fp8` of a unit's marked parameters, and counts them in `layers`. It reorders them so
/// that those of one mark follow each other, in the mark's order.
void choose_fp8(std::vector<Parameter>& parameters, std::int64_t min_width, Fp8Layers& layers);

}  // namespace tandem::detail
