#pragma once

#include <cstdint>

namespace tandem {

/// What a data set does with files that are named as validation or test data.
enum class HeldOut : std::uint8_t {
  /// For training: leaves them out, and refuses a folder that has no others. Such a file is still
  /// read if the path names it directly.
  kLeaveOut,
  /// Leaves them out, unless the folder has no others.
  kIfNoOthers,
  /// For validation: the validation files, or else the test files, or else all.
  kPrefer
};

}  // namespace tandem
