#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "cost/workload.h"

// The files that tell the planner of a model other than the decoder.
namespace tandem::models {

/// The "format" of a list of operations.
inline constexpr std::string_view kOperationsFormat = "tandem-operations";

/// Whether `path` is meant for `read_costs`, and so is no config.json.
bool is_costs_file(const std::filesystem::path& path);

/// The model in a list of operations, on `seq_len` rows for each sample. Its errors leave naming
/// the file to the caller.
detail::cost::Model listed_model(std::string_view text, std::int64_t seq_len);

}  // namespace tandem::models
