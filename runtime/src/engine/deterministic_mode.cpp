#include "engine/deterministic_mode.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "io/text.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

// cuBLAS needs no setting: libtorch gives each of its handles and streams a workspace of its own.
struct DeterminismSettings {
  bool algorithms = true;
  // Attention's backward is deterministic only without it.
  bool warn_only = false;
  // It would cost a pass over every new tensor.
  bool fill_uninitialized = false;
  bool cudnn = true;
  // It would choose among deterministic algorithms by their times.
  bool benchmark_cudnn = false;
  bool onednn = true;
};

DeterminismSettings swap_settings(const DeterminismSettings& settings) {
  auto& context = at::globalContext();
  const DeterminismSettings earlier{
      .algorithms = context.deterministicAlgorithms(),
      .warn_only = context.deterministicAlgorithmsWarnOnly(),
      .fill_uninitialized = context.deterministicFillUninitializedMemory(),
      .cudnn = context.deterministicCuDNN(),
      .benchmark_cudnn = context.benchmarkCuDNN(),
      .onednn = context.deterministicMkldnn()};
  context.setDeterministicAlgorithms(settings.algorithms, settings.warn_only);
  context.setDeterministicFillUninitializedMemory(settings.fill_uninitialized);
  context.setDeterministicCuDNN(settings.cudnn);
  context.setBenchmarkCuDNN(settings.benchmark_cudnn);
  context.setDeterministicMkldnn(settings.onednn);
  return earlier;
}

std::mutex determinism_mutex;
int live_deterministic_modes = 0;
DeterminismSettings original_settings;

}  // namespace

DeterministicMode::DeterministicMode() {
  const std::scoped_lock lock(determinism_mutex);
  const auto earlier = swap_settings({});
  if (live_deterministic_modes++ == 0) original_settings = earlier;
}

DeterministicMode::~DeterministicMode() {
  const std::scoped_lock lock(determinism_mutex);
  if (--live_deterministic_modes == 0) swap_settings(original_settings);
}

void warn_if_nccl_is_nondeterministic() {
  // It lists the algorithms to use, or after a caret those to leave out.
  const char* setting = std::getenv("NCCL_ALGO");
  auto list = lower_case(setting != nullptr ? setting : "^");
  const bool excludes = list.starts_with('^');
  std::ranges::replace_if(
      list, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; }, ' ');
  const auto names = split_text(list, ' ');
  const auto allows = [&](std::string_view name) {
    return (std::ranges::count(names, name) > 0) != excludes;
  };
  if (!allows("nvls") && !allows("nvlstree")) return;
  log::warning(
      "[Engine] deterministic is set, but NCCL may sum in an NVLink switch, in no fixed order; "
      "start the job with NCCL_ALGO=^NVLS,NVLSTree");
}

}  // namespace tandem::detail
