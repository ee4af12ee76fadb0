#pragma once

#include <optional>

#include "io/descriptor.h"

namespace tandem::detail {

/// The terminal on which a person watches this process's standard output.
///
/// `isatty` cannot tell: mpirun gives each rank a pseudo-terminal, and copies what arrives there to
/// its own output, which may be a file. So this asks the nearest ancestor with another output.
class Terminal {
 public:
  /// Nothing if the output ends up elsewhere, or the job runs in the background.
  static std::optional<Terminal> find();

  /// Its present width, or 0 if it does not say.
  int columns() const;

 private:
  explicit Terminal(Descriptor descriptor);

  Descriptor descriptor_;
};

}  // namespace tandem::detail
