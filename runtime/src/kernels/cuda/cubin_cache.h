#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace tandem::detail::cuda {

/// "kernels" in TANDEM_CACHE, which defaults to ~/.cache/tandem. Empty if HOME is not set either.
std::filesystem::path cubin_folder();

/// What `compile` returns, or returned earlier for this very `identity`. If the folder cannot be
/// used, it just compiles. Any number of processes may share it.
std::string cached_cubin(const std::filesystem::path& folder, const std::string& identity,
                         const std::function<std::string()>& compile);

}  // namespace tandem::detail::cuda
