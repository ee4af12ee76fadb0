#include "kernels/cuda/cubin_cache.h"

#include <optional>

#include "io/checksum.h"
#include "io/environment.h"
#include "io/file.h"
#include "io/output_file.h"
#include "tandem/log.h"

namespace tandem::detail::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kLargestFile = 16 << 20;

// A file holds this checksum, then the cubin. It covers the identity, so that a misplaced file
// fails too.
std::string file_checksum(const std::string& identity, std::string_view cubin) {
  return Checksum().add(identity).add(cubin).digits();
}

std::optional<std::string> read_cubin(const fs::path& path, const std::string& identity) try {
  const auto content = InputFile(path).head(kLargestFile);
  auto cubin = content.substr(std::min(content.size(), file_checksum("", "").size()));
  if (content.starts_with(file_checksum(identity, cubin))) return cubin;
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

void write_cubin(const fs::path& path, const std::string& identity, const std::string& cubin) {
  try {
    fs::create_directories(path.parent_path());
    publish(path, file_checksum(identity, cubin) + cubin);
  } catch (const std::runtime_error& error) {
    log::debug(concat("[kernels] a compiled kernel is not cached: ", error.what()));
  }
}

}  // namespace

fs::path cubin_folder() {
  for (const auto& [variable, below] : {std::pair("TANDEM_CACHE", "kernels"),
                                        {"XDG_CACHE_HOME", "tandem/kernels"},
                                        {"HOME", ".cache/tandem/kernels"}}) {
    const auto folder = environment_variable(variable);
    if (!folder.empty()) return fs::path(folder) / below;
  }
  return {};
}

std::string cached_cubin(const fs::path& folder, const std::string& identity,
                         const std::function<std::string()>& compile) {
  if (folder.empty()) return compile();
  const auto path = folder / (Checksum().add(identity).digits() + ".kernel");
  if (auto cubin = read_cubin(path, identity)) return *std::move(cubin);
  auto cubin = compile();
  write_cubin(path, identity, cubin);
  return cubin;
}

}  // namespace tandem::detail::cuda
