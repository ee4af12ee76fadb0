#pragma once

#include <string>

#include "checkpoint/health.h"

// Between a live engine and its record in a checkpoint.
namespace tandem::detail {

class EngineState;
class Restore;

/// Of an engine that has settled. All ranks call it.
EngineRecord record_engine(EngineState& engine);

/// Plans to give the engine that is tracked as `entry` its history back. Call it once all settings
/// are compared.
void plan_engine_record(Restore& restore, const std::string& entry, EngineState& engine);

}  // namespace tandem::detail
