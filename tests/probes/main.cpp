// The probes are one program, since each would hold a copy of the library, and a bundle has a limit
// on its size.
#include <iostream>
#include <string_view>

#include "probes.h"

int main(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  if (name == "collective-times") return collective_times::run(argc - 1, argv + 1);
  if (name == "step-parts") return step_parts::run(argc - 1, argv + 1);
  std::cerr << "usage: probe collective-times|step-parts ARGUMENT...\n";
  return 2;
}
