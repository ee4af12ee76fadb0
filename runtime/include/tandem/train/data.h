#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "tandem/data_loader.h"
#include "tandem/dataset.h"
#include "tandem/train/flags.h"

namespace tandem::train {

/// A pointer that also takes a data set by value.
class SharedDataset : public std::shared_ptr<const Dataset> {
 public:
  SharedDataset() = default;
  template <std::derived_from<Dataset> Set>
  SharedDataset(Set set)  // NOLINT(google-explicit-constructor)
      : shared_ptr(std::make_shared<const Set>(std::move(set))) {}
  template <std::derived_from<Dataset> Set>
  SharedDataset(std::shared_ptr<Set> set)  // NOLINT(google-explicit-constructor)
      : shared_ptr(std::move(set)) {}
};

/// What a run learns from.
struct Data {
  SharedDataset training;
  /// Null for none.
  SharedDataset validation;
  /// For what no flag decides: `workers`, `prefetch`, `float_dtype`, `collate`, `max_bad_samples`,
  /// `pack` for a data set whose fields have padding, and in training `sample_weights`.
  LoaderOptions loader;
};

struct Loaders {
  /// The step at which the run ends, by --steps or --epochs.
  std::int64_t steps = 0;
  /// Samples in a step, over all ranks.
  std::int64_t global_batch = 0;
  /// One loop hands out all those steps, across the ends of epochs.
  DataLoader training;
  /// One loop, after `seek(0)`, gives each sample weight 1 once; or those of --eval-batches.
  std::optional<DataLoader> validation;
};

/// A run that resumes keeps its batches on ranks that do not divide them, by samples of weight 0.
/// All ranks call it.
Loaders make_loaders(World& world, const Flags& flags, const Data& data);

}  // namespace tandem::train
