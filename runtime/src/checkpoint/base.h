#pragma once

#include <string>

#include "checkpoint/manifest.h"

// A model's base: its frozen parameters, which a checkpoint describes but does not hold.
namespace tandem::detail {

class Restore;
class StateDict;

/// Describes the engine's frozen parameters and adapters. All ranks call it.
Manifest::Base describe_base(const StateDict& engine, const char* call);

/// Compares the adapters' scales, as settings, with those of the engine that was saved as `entry`.
void compare_adapters(Restore& restore, const std::string& entry, const Manifest::Base& now);
/// Throws unless that engine had the same frozen parameters, with the same values.
void check_base(const Restore& restore, const std::string& entry, const Manifest::Base& now);

}  // namespace tandem::detail
