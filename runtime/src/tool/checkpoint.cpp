// `tandem checkpoint`.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <set>

#include "checkpoint/entries.h"
#include "checkpoint/export.h"
#include "checkpoint/folder.h"
#include "checkpoint/health.h"
#include "io/output_folder.h"
#include "io/text.h"
#include "tandem/log.h"
#include "tandem/models/expert_layout.h"
#include "tandem/tool.h"

namespace tandem::tool {
namespace {

using detail::concat;
using detail::StoredCheckpoint;

// Names come from the file, so control characters are kept from the terminal.
template <typename... Parts>
void print(const Parts&... parts) {
  std::cout << detail::printable(concat(parts...)) << '\n';
}

/// The first of `paths` that opens and, with `verify`, matches its checksums.
StoredCheckpoint open_first_usable(const std::vector<std::filesystem::path>& paths, bool verify) {
  for (auto path = paths.begin();; ++path) try {
      StoredCheckpoint stored(*path);
      if (verify) stored.verify();
      return stored;
    } catch (const detail::CannotRead&) {
      throw;
    } catch (const Error& error) {
      if (path + 1 == paths.end()) throw;
      log::warning(concat(error.what(), ". Falling back to '", path[1].string(), "'"));
    }
}

/// Empty unless the run has diverged.
std::string describe_divergence(const detail::Paths& paths) try {
  const auto health = detail::Health::of(paths);
  // A path that names one checkpoint says nothing of the others.
  return health.divergence.empty() || paths.size() == 1 ? health.divergence : health.advice();
} catch (const detail::CannotRead& error) {
  return concat("the run's health is unknown: ", error.what());
}

void print_health(const detail::Manifest& manifest, const detail::Paths& paths) {
  const auto divergence = describe_divergence(paths);
  print("health   ", !divergence.empty()        ? divergence
                     : manifest.engines.empty() ? "not recorded"
                                                : "no sign of divergence");
  for (const auto& [entry, texts] : manifest.engines) {
    const auto history = detail::EngineRecord::of(manifest, entry).history;
    print("  ", entry, ": ", history.skipped_all() ? "every step was skipped" : history.describe());
  }
  if (manifest.keep) print("keep     ", manifest.keep == 0 ? "all" : concat(*manifest.keep));
  if (manifest.best) print("best     step ", *manifest.best);
}

void print_base(const detail::Manifest::Base& base) {
  std::set<std::string> paths;
  for (const auto& [name, frozen] : base.frozen) {
    print("  frozen/", name, ": ", at::IntArrayRef(frozen.shape));
    paths.insert(frozen.path);
  }
  for (const auto& [name, adapter] : base.adapters)
    print("  adapter/", name, ": scale ", adapter.scale);
  for (const auto& path : paths) {
    print("  frozen weights are not held here; they came from ",
          path.empty() ? "the program" : "'" + path + "'");
  }
}

std::string choose_engine(const detail::Manifest& manifest, const std::string& wanted) {
  std::vector<std::string> engines;
  std::string names;
  for (const auto& [name, kind] : manifest.entries) {
    if (kind == detail::kEngineKind) names += " '" + engines.emplace_back(name) + "'";
  }
  if (engines.empty()) throw Error("the checkpoint holds no model");
  if (wanted.empty() && engines.size() == 1) return engines.front();
  if (std::ranges::count(engines, wanted) == 0) throw Error("pass --engine with one of", names);
  return wanted;
}

}  // namespace

void inspect_checkpoint(const std::string& path) {
  const auto paths = detail::find_checkpoints(path);
  const auto stored = open_first_usable(paths, false);
  const auto& manifest = stored.manifest();
  double bytes = 0;
  for (const auto& [name, file] : manifest.files) bytes += static_cast<double>(file.bytes);
  print(stored.path().string());
  print("format ", manifest.version, ", step ", manifest.step, ", saved on ", manifest.ranks,
        " rank(s), ", detail::format_fixed(bytes / (1 << 20), 1), " MiB");
  print_health(manifest, paths);
  for (const auto& [name, value] : manifest.settings) print("setting  ", name, ": ", value);
  for (const auto& [name, file] : manifest.files)
    print("file     ", name, ", ", file.bytes, " bytes");
  for (const auto& [entry, kind] : manifest.entries) {
    print("entry    ", entry, ": ", kind);
    for (const auto& [name, value] : manifest.values) {
      if (name.starts_with(entry + "/") && !name.starts_with(entry + "/group/"))
        print("  ", name.substr(entry.size() + 1), ": ", value);
    }
    for (const auto& [name, tensor] : manifest.tensors) {
      if (kind == detail::kEngineKind && name.starts_with(entry + "/"))
        print("  ", name.substr(entry.size() + 1), ": ", tensor.dtype, " ",
              at::IntArrayRef(tensor.shape));
    }
    print_base(manifest.base_of(entry));
  }
  for (const auto& other : paths) {
    if (other != stored.path()) print("also here: ", other.string());
  }
}

int verify_checkpoints(const std::string& path) {
  int status = 0;
  for (const auto& each : detail::find_checkpoints(path)) try {
      StoredCheckpoint(each).verify();
      print(each.string(), ": whole");
    } catch (const Error& error) {
      if (!std::filesystem::exists(each)) continue;  // a live job has pruned it
      print(each.string(), ": ", error.what());
      status = 1;
    }
  return status;
}

void export_checkpoint(const std::string& path, const ExportRequest& request) {
  auto paths = detail::find_checkpoints(path);
  if (request.best) paths = {detail::find_best(open_first_usable(paths, false))};
  auto stored = open_first_usable(paths, true);
  const auto divergence = describe_divergence(paths);
  if (!divergence.empty()) log::warning(divergence);
  const auto step = stored.manifest().step;
  const auto folder = request.folder.empty() ? concat("export-step-", step) : request.folder;
  if (!divergence.empty() && detail::holds_export(folder)) {
    throw Error("the export in '", folder, "' stays, since these weights may be ruined; export a ",
                "healthy checkpoint, or name another folder");
  }
  const std::map<std::string, at::ScalarType> dtypes = {
      {"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}};
  const auto separate = models::separate_experts(stored.attached_files());
  const ExportOptions options{.dtype = dtypes.at(request.dtype),
                              .parts = request.experts == "separate" ? separate : WeightParts()};
  detail::export_checkpoint(stored, choose_engine(stored.manifest(), request.engine), folder,
                            options, request.base, separate);
  print("exported step ", step, " to ", folder);
}

}  // namespace tandem::tool
