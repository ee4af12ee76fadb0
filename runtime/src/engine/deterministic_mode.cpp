#include "engine/deterministic_mode.h"

#include <ATen/Context.h>

#include <mutex>

namespace tandem::detail {
namespace {

// cuBLAS needs no setting: libtorch gives each of its handles and streams a workspace of its own.
struct Settings {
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

Settings exchange_settings(const Settings& settings) {
  auto& context = at::globalContext();
  const Settings earlier{.algorithms = context.deterministicAlgorithms(),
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

std::mutex mutex;
int holders = 0;
Settings found;

}  // namespace

DeterministicMode::DeterministicMode() {
  const std::scoped_lock lock(mutex);
  const auto earlier = exchange_settings({});
  if (holders++ == 0) found = earlier;
}

DeterministicMode::~DeterministicMode() {
  const std::scoped_lock lock(mutex);
  if (--holders == 0) exchange_settings(found);
}

}  // namespace tandem::detail
