#pragma once

#include <filesystem>
#include <string>

namespace tandem::detail::report {

/// The streams and buffers of the first rank in a timeline.json, as HTML. Throws if it is none.
std::string draw_timeline(const std::filesystem::path& path);

}  // namespace tandem::detail::report
