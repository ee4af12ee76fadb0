#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "tandem/train/report.h"

namespace tandem::detail {

/// A run's metrics as TensorBoard reads them: the newest file in `folder` has each value of a step
/// once, and older files have none.
class EventFile {
 public:
  explicit EventFile(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Keeps a copy of what is there as another run, in a folder whose name ends in `suffix`.
  void set_aside(const std::string& suffix) const;
  /// Drops the values after `step`.
  void rewind(std::int64_t step) const;
  void add(std::int64_t step, const train::Metrics& metrics) const;
  /// Sets values of `step`, in place of those with the same keys.
  void amend(std::int64_t step, const train::Metrics& metrics) const;
  /// Returns once the values are on the disk.
  void sync() const;

 private:
  using Filter = std::function<bool(std::int64_t step, std::string_view event)>;

  /// The file, which is made if there is none.
  std::filesystem::path path() const;
  /// Replaces the file with one of the events that are to `keep`, and `metrics` at `step`.
  void rewrite(const Filter& keep, std::int64_t step, const train::Metrics& metrics) const;

  std::filesystem::path folder_;
};

}  // namespace tandem::detail
