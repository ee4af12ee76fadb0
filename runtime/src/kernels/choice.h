#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <functional>
#include <map>
#include <string>

// Chooses this process's kernels. Tandem's own are used, unless TANDEM_KERNELS says otherwise or
// one fails its check on any rank. Such a fault is a warning, or with TANDEM_KERNELS=tandem an
// error. All calls are thread-safe.
namespace tandem::detail {
class WorldState;
}

namespace tandem::detail::kernels {

/// Checks the kernels for fp32 and for these dtypes, and then shares the faults. All ranks call it.
void agree(WorldState& world, c10::ScalarType dtype, c10::ScalarType state_dtype = c10::kFloat);

/// Whether this rank has found a fault since the ranks last shared theirs.
bool has_unshared_faults();
/// Tells every rank of the faults that any has found. All ranks call it.
void share_faults(WorldState& world);
/// The cause, for each kernel that is ruled out by one.
std::map<std::string, std::string> faults();

/// For calls outside the table. Runs `check`, which throws on a fault, at the first call for each
/// `name` and `variant`. One fault rules out all variants.
bool passes(const std::string& name, const std::string& variant,
            const std::function<void()>& check);

/// Reports a fallback to libtorch's operations. It throws on a GPU with TANDEM_KERNELS=tandem.
void note_fallback(c10::Device device, const char* why);

/// Frees what the update's kernels keep on a GPU from step to step. They make it again if need be.
void free_slice_tables();

/// Such as "Tandem's kernels, compiled for sm_90 and checked against libtorch".
std::string describe(c10::Device device, c10::ScalarType dtype);

}  // namespace tandem::detail::kernels
