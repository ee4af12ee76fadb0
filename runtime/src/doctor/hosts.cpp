// What each rank has been given: its host, device, cores and libraries.
#include <ATen/Version.h>
#include <dlfcn.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "doctor/checks.h"
#include "io/text.h"
#include "world_state.h"

namespace tandem::detail::doctor {
namespace {

std::vector<std::string> from_all(World& world, const std::string& text) {
  return world.state()->host().all_gather("doctor", text);
}

/// Adds one finding for all the ranks that have a `problem`, which follows the words "rank N".
void report_problem(World& world, Findings& findings, Verdict verdict, const std::string& problem,
                    const std::string& advice) {
  const auto problems = from_all(world, problem);
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first == problems.end()) return;
  const auto more = world.size() - std::ranges::count(problems, "") - 1;
  findings.push_back({verdict,
                      concat("rank ", first - problems.begin(), " ", *first,
                             more > 0 ? concat(" (and ", more, " more)") : ""),
                      advice});
}

/// The same for those whose `value` is not rank 0's.
void report_difference(World& world, Findings& findings, Verdict verdict, const std::string& value,
                       const std::string& advice) {
  const auto first = world.state()->host().broadcast("doctor", value);
  report_problem(world, findings, verdict,
                 value == first ? "" : concat("has ", value, ", but rank 0 has ", first), advice);
}

std::string lack_of_cores(const World& world) {
  const auto cores = sysconf(_SC_NPROCESSORS_ONLN);
  if (world.local_size() > cores)
    return concat("is one of ", world.local_size(), " on a host with ", cores, " core(s)");
  const auto share = world.state()->placement().cores;
  if (world.threads() <= share) return "";
  return concat("has ", world.threads(), " threads, but ", share, " core(s) for them");
}

std::string lack_of_shared_memory(const World& world) {
  constexpr std::uintmax_t kLeast = 256 << 20;
  std::error_code unknown;
  const auto available = std::filesystem::space("/dev/shm", unknown).available;
  if (unknown || world.local_size() == 1 || available >= kLeast) return "";
  return concat("has only ", available >> 20, " MiB free in /dev/shm");
}

// Only the list of its build settings tells the version of the library itself.
std::optional<std::string> loaded_torch_version() {
  const std::string settings = at::show_config();
  const std::string key = "TORCH_VERSION=";
  const auto found = settings.find(key);
  if (found == std::string::npos) return std::nullopt;
  const auto start = found + key.size();
  const auto end = settings.find_first_not_of("0123456789.", start);
  if (end == start) return std::nullopt;
  return settings.substr(start, end - start);
}

std::string mpi_version() {
  char text[MPI_MAX_LIBRARY_VERSION_STRING] = {};
  int length = 0;
  MPI_Get_library_version(text, &length);
  std::string version = text;
  std::ranges::replace(version, '\t', ' ');
  return version.substr(0, version.find_first_of(",\n"));
}

// Looked up by name, so that this file is the same with and without CUDA. 0 if that fails.
int version_from(const char* call) {
  int version = 0;
  const auto ask = reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, call));
  return ask != nullptr && ask(&version) == 0 ? version : 0;
}

std::string cuda_version(const char* call) {
  const int version = version_from(call);
  return version > 0 ? concat(version / 1000, ".", version % 1000 / 10) : "unknown";
}

}  // namespace

Findings check_ranks(World& world) {
  auto& state = *world.state();
  Findings findings;
  const auto descriptions = from_all(world, state.describe_rank());
  for (int rank = 0; rank < world.size(); ++rank)
    findings.push_back({.fact = concat("rank ", rank, ": ", descriptions[rank])});
  if (world.size() == 1) {
    findings.push_back({Verdict::kWarning, "there is one rank, so nothing was sent anywhere",
                        "Start it as you will start the training, under mpirun or srun"});
  }
  report_problem(world, findings, Verdict::kWarning,
                 state.is_bound_to_one_core() ? "is bound to one core" : "",
                 concat("All its threads must share that; ", kBindingRemedy));
  report_problem(world, findings, Verdict::kWarning, lack_of_cores(world),
                 "Start fewer ranks on a host, or lower OMP_NUM_THREADS");
  report_difference(world, findings, Verdict::kWarning, world.device_name(),
                    "The slowest and smallest device holds for all ranks; use one kind");
  report_problem(
      world, findings, Verdict::kWarning, lack_of_shared_memory(world),
      "The ranks of a host talk through it; give a container more, as with --shm-size=1g");
  return findings;
}

Findings check_libraries(World& world) {
  const auto built_for =
      concat(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR, ".", TORCH_VERSION_PATCH);
  const auto loaded = loaded_torch_version().value_or(built_for);
  std::vector<std::string> versions = {"Tandem " TANDEM_VERSION, "libtorch " + loaded,
                                       mpi_version()};
  const bool has_gpu = world.device_kind() == DeviceKind::kCuda;
  if (has_gpu) {
    const int nccl = version_from("ncclGetVersion");
    versions.push_back("CUDA " + cuda_version("cudaRuntimeGetVersion"));
    versions.push_back(concat("NCCL ", nccl / 10000, ".", nccl / 100 % 100, ".", nccl % 100));
  }

  Findings findings;
  report_problem(world, findings, Verdict::kFailure,
                 loaded == built_for
                     ? ""
                     : concat("loaded libtorch ", loaded, ", but was built for ", built_for),
                 "Take the other libtorch out of LD_LIBRARY_PATH, or run launch/build again");
  for (const auto& version : versions) {
    report_difference(
        world, findings, Verdict::kFailure, version,
        "Run one build, from a folder that all hosts share, with the same modules and "
        "LD_LIBRARY_PATH everywhere");
  }
  if (has_gpu) {
    versions.push_back("a driver for CUDA " + cuda_version("cudaDriverGetVersion"));
    report_difference(world, findings, Verdict::kWarning, versions.back(),
                      "If the collectives fail or are slow, give all hosts the same driver");
  }
  findings.insert(findings.begin(), {.fact = "rank 0 has " + join(versions, ", ")});
  return findings;
}

}  // namespace tandem::detail::doctor
