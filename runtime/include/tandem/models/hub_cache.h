#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace tandem::models {

/// The folder of a model such as "Qwen/Qwen3-0.6B" in Hugging Face's cache, if its main revision is
/// there, or the one that follows an "@". It holds only the files that were downloaded. The cache
/// is where their client puts it: by HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME or HOME. Nothing is
/// fetched. Local.
std::optional<std::filesystem::path> find_in_hub_cache(const std::string& name);

}  // namespace tandem::models
