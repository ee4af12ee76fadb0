#pragma once

#include <string>
#include <vector>

#include "engine/sharding.h"
#include "schedule/schedule.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// Throws unless each option has a valid value, and they suit each other and the world.
void check_engine_options(const EngineOptions& options, WorldState& world);

/// A line for each option, for the ranks to compare.
std::vector<std::string> describe_options(const EngineOptions& options, const Sharding& sharding);

/// `casts` is `Model::casts_weights`.
ScheduleOptions schedule_options_for(const EngineOptions& options, const Sharding& sharding,
                                     bool casts);

}  // namespace tandem::detail
