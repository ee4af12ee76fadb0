#pragma once

#include <string>

namespace tandem::cli {

/// `tandem report`: draws the run in `folder` as the page `to`, by default report.html in there.
/// It replaces no file but an earlier report.
void write_report(const std::string& folder, const std::string& to);

}  // namespace tandem::cli
