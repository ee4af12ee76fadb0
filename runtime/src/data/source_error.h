#pragma once

#include <atomic>

#include "tandem/error.h"

namespace tandem::detail {

/// A failure of the server, the network or the cache. It is no fault of the sample that met it, so
/// a loader never skips it.
class SourceError : public Error {
 public:
  using Error::Error;
};

/// Set on a loader's worker threads. Once the flag is true, long waits end with a SourceError.
inline thread_local const std::atomic<bool>* loader_stop_flag = nullptr;
inline bool loader_is_stopping() { return loader_stop_flag != nullptr && *loader_stop_flag; }

}  // namespace tandem::detail
