#pragma once

#include <ctime>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/storage_options.h"

namespace tandem::detail {

/// The header lines that sign a GET of `url` with AWS Signature Version 4, `Host` among them. The
/// URL's path and query must be percent-encoded, and the query sorted.
///
/// libcurl can sign too, but before 7.86 it leaves out the session token, and S3 refuses that.
std::vector<std::string> signed_headers(std::string_view url, const S3Options& account,
                                        std::time_t now);

}  // namespace tandem::detail
