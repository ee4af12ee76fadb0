#pragma once

#include <vector>

namespace tandem::test::emulator {

struct PlantedFault {
  /// Of the table.
  const char* operation;
  const char* symbol;
  /// For Settings::planted.
  const char* name;
};

/// PlantedFaults.cmake lists them.
std::vector<PlantedFault> planted_faults();

}  // namespace tandem::test::emulator
