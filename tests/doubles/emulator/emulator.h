#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "doubles/device_model.h"

// Runs CUDA kernels that were compiled for the host. Each thread of a block is a fiber, and each
// warp runs alone for as long as CUDA would let it: up to the next barrier.
namespace tandem::test::emulator {

struct Dimensions {
  unsigned x;
  unsigned y;
};

/// Of blocks, warps and lanes. By default it changes with every launch.
enum class Order : std::uint8_t { kAlternating, kAscending, kDescending };

struct Settings {
  Order order = Order::kAlternating;
  /// The planted fault whose kernels take the place of the real ones. TANDEM_DOUBLES_PLANT sets it.
  std::string planted;
  /// Runs only the grid's last column of blocks, to reach the end of a huge tensor.
  bool only_last_blocks = false;
  /// Cuts each side of a grid to this, as CUDA's limits cut a huge one; 0 for no cut.
  unsigned most_blocks = 0;
};
Settings& settings();

struct Tally {
  std::int64_t launches = 0;
  /// Read or written, where a byte counts once in each direction and launch.
  std::int64_t bytes = 0;
};
/// By symbol.
std::map<std::string, Tally>& tallies();

/// Returns what the kernel read and wrote. Throws if the launch or the kernel breaks a rule.
std::vector<doubles::Range> launch(const std::string& symbol, Dimensions grid, unsigned threads,
                                   const void* arguments);

// The rest is for the kernels.

/// `planted` is empty for a real kernel.
bool add_kernel(const char* planted, const char* symbol, unsigned most_threads,
                void (*body)(const void* arguments)) noexcept;

extern Dimensions thread_index, block_index, block_size, grid_size;

void synchronize_block();
float exchange_in_warp(float value, int lane_mask);
void access(const void* base, const void* place, std::size_t bytes, std::size_t alignment,
            bool writes);
/// Ends the launch. It is not marked as never returning, which AddressSanitizer would object to.
void fail(const char* cause);

}  // namespace tandem::test::emulator
