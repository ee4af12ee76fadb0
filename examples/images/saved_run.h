#pragma once

#include <string>
#include <vector>

namespace images {

// --eval-only loads just the weights, so nothing else compares its data with what they learnt from.
// Both calls are local, read the newest checkpoint in `out`, and pass if there is none.

/// Throws unless the weights number their classes like `classes`.
void check_saved_classes(const std::string& out, const std::vector<std::string>& classes);

/// Throws if the weights were trained on the data set with the fingerprint `whole`, and not on just
/// its `part`.
void check_saved_part(const std::string& out, const std::string& whole, const std::string& part);

}  // namespace images
