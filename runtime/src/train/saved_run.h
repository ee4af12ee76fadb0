#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a job asks the newest checkpoint in `out` before it resumes. All calls are local, and pass
// or return nothing if there is none.
namespace tandem::detail {

std::optional<std::int64_t> saved_global_batch(const std::string& out);

// These are empty if it has no such thing.
std::string saved_setting(const std::string& out, const std::string& name);
/// Of what was tracked as `entry`.
std::string saved_kind(const std::string& out, const std::string& entry);
/// Rank 0's value of the string that was tracked as `entry`.
std::string saved_text(const std::string& out, const std::string& entry);

// --eval-only loads just the weights, so nothing else compares its data with what they learnt from.

/// Throws unless the weights number their classes like `classes`.
void check_saved_classes(const std::string& out, const std::vector<std::string>& classes);

/// Throws if the weights were trained on the data set with the fingerprint `whole`, and not on just
/// its `part`.
void check_saved_part(const std::string& out, const std::string& whole, const std::string& part);

}  // namespace tandem::detail
