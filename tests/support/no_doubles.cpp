#include "support/job.h"

namespace tandem::test {

bool uses_doubles() { return false; }
void compute_touches(const void* /*data*/, std::size_t /*bytes*/, bool /*writes*/,
                     const char* /*what*/) {}
void host_writes(const void* /*data*/, std::size_t /*bytes*/, const char* /*what*/) {}
std::vector<std::string> take_violations() { return {}; }

}  // namespace tandem::test
