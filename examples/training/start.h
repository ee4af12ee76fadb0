#pragma once

#include <exception>
#include <optional>

#include "tandem/world.h"

namespace training {

/// A trainer's `main`. The flags are read first, since --timeout also limits the start of MPI.
/// Help and errors wait until MPI runs, so that one rank prints them.
template <typename Flags, typename Train>
int start(int argc, char** argv, std::optional<Flags> (*parse)(int, const char* const*),
          const Train& train) {
  std::optional<Flags> flags;
  std::exception_ptr error;
  try {
    flags = parse(argc, argv);
  } catch (...) {
    error = std::current_exception();
  }
  return tandem::run(argc, argv, (flags ? flags->world : tandem::WorldOptions()).timeout, [&] {
    if (error) std::rethrow_exception(error);
    if (flags) return train(*flags);
    parse(argc, argv);  // for the help
    return 0;
  });
}

}  // namespace training
