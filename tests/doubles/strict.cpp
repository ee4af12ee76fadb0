// For programs that are no tests: a broken rule or a fallback to libtorch's kernels ends the run.
#include <cstdlib>

#include "doubles/device_model.h"

namespace {

[[gnu::constructor]] void be_strict() {
  setenv("TANDEM_KERNELS", "tandem", /*replace=*/0);
  tandem::test::doubles::exit_at_violations();
}

}  // namespace
