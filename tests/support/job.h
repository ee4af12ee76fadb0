#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tandem/world.h"

// What tests that run under mpirun share.
namespace tandem::test {

/// The one world of the test program.
World& world();
inline bool is_last_rank() { return world().rank() == world().size() - 1; }

/// How many cases a property test runs: `usual`, unless --cases=N says otherwise.
int case_count(int usual);

// A program is linked either with the real CUDA libraries, where these do nothing, or with the
// doubles.
bool uses_doubles();
/// Declares that work on the compute stream, or the host itself, touches some memory now.
void compute_touches(const void* data, std::size_t bytes, bool writes, const char* what);
void host_writes(const void* data, std::size_t bytes, const char* what);
/// The rules of CUDA and NCCL that were broken since the last call.
std::vector<std::string> take_violations();

}  // namespace tandem::test
