#pragma once

#include <map>
#include <string>
#include <vector>

#include "training/flags.h"

namespace training {

/// Throws if a file that the run will write cannot be written, or would replace one of `inputs`, a
/// checkpoint or another output. `exported` are the files that go with the weights. Local; call it
/// once the checkpoints have their folder.
void check_outputs(const Flags& flags, const std::vector<std::string>& inputs,
                   const std::map<std::string, std::string>& exported);

}  // namespace training
