#pragma once

#include <string>

#include "checkpoint/health.h"

// Saves and restores an engine's EngineRecord.
namespace tandem::detail {

class Restore;
class StateDict;

/// Follows `check_between_steps`. All ranks call it.
EngineRecord record_engine(const StateDict& engine);

/// Plans to give the engine that is tracked as `entry` its history back. Call it once all settings
/// are compared.
void plan_engine_record(Restore& restore, const std::string& entry, const StateDict& engine);

}  // namespace tandem::detail
