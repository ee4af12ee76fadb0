#pragma once

#include <cstdint>

namespace tandem {

/// What a data set does with files that are named as validation or test data.
enum class HeldOut : std::uint8_t {
  /// For training. A folder that has no other files is refused; a file that is itself named is not.
  kLeaveOut,
  /// The same, but such a folder gives them.
  kIfNoOthers,
  /// For validation: the validation files, or else the test files, or else all.
  kPrefer
};

}  // namespace tandem
