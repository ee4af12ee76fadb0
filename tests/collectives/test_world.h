#pragma once

#include "support/job.h"
#include "world_state.h"

// The inside of the world that the tests of one job share.
namespace tandem::test {

inline detail::WorldState& state() { return *world().state(); }
inline detail::Backend& backend() { return state().backend(); }
/// For exactly one collective.
inline detail::Communicator& communicator() { return state().collective("a test's collective"); }

}  // namespace tandem::test
