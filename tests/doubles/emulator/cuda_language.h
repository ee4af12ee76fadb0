#pragma once

// As much of CUDA C++ as the kernels use, for a host compiler.

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "doubles/emulator/emulator.h"
#include "kernels/cuda/arguments.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses): CUDA's names
#define __device__
#define __shared__ static
#define threadIdx tandem::test::emulator::thread_index
#define blockIdx tandem::test::emulator::block_index
#define blockDim tandem::test::emulator::block_size
#define gridDim tandem::test::emulator::grid_size

#define TANDEM_TEXT_OF(word) #word
#define TANDEM_SYMBOL(name, format) "tandem_" #name "_" TANDEM_TEXT_OF(format)
/// The enclosing namespace has kPlanted, the name of its fault.
#define TANDEM_KERNEL(name, threads, Arguments)                                                 \
  void name(const Arguments& a);                                                                \
  const bool name##_is_added =                                                                  \
      tandem::test::emulator::add_kernel(kPlanted, TANDEM_SYMBOL(name, TANDEM_FORMAT), threads, \
                                         tandem::detail::cuda::call<Arguments, name>);          \
  void name(const Arguments& a)
#define TANDEM_ACCESS(base, place, writes) \
  tandem::test::emulator::access(base, place, sizeof(*place), alignof(decltype(*place)), writes)
#define TANDEM_REQUIRE(condition, message) \
  ((condition) ? void() : tandem::test::emulator::fail("asserts: " message))

namespace tandem::detail::cuda {

template <typename Arguments, void (*kKernel)(const Arguments&)>
void call(const void* arguments) {
  kKernel(*static_cast<const Arguments*>(arguments));
}

inline void __syncthreads() { test::emulator::synchronize_block(); }
inline float __shfl_xor_sync(unsigned /*all_lanes*/, float value, int lane_mask) {
  return test::emulator::exchange_in_warp(value, lane_mask);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
using std::isnan;
inline unsigned umax(unsigned a, unsigned b) { return std::max(a, b); }
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return umax(a & 0xffffU, b & 0xffffU) | umax(a & 0xffff0000U, b & 0xffff0000U);
}
// No other thread runs meanwhile.
inline void atomicMax(unsigned* place, unsigned value) { *place = umax(*place, value); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const std::uint64_t bytes = low | (std::uint64_t{high} << 32);
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<unsigned>((bytes >> (8 * ((selectors >> (4 * i)) & 7))) & 0xff)
              << (8 * i);
  return result;
}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
// As the GPU computes these two, with the errors that this brings.
inline float __expf(float x) { return std::exp2(x * 0x1.715476p0F); }
inline float __fdividef(float x, float y) { return std::abs(y) > 0x1p126F ? x * 0 : x * (1 / y); }
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)

// What prelude.cu has in PTX.
inline float from_fp16(unsigned bits) {
  return c10::Half(static_cast<std::uint16_t>(bits), c10::Half::from_bits());
}
inline unsigned to_fp16(float value) { return c10::Half(value).x; }
inline unsigned to_bf16_pair(float low, float high) {
  return c10::BFloat16(low).x | (unsigned{c10::BFloat16(high).x} << 16);
}
inline unsigned to_e4m3_pair(float low, float high) {
  const auto byte = [](float value) -> unsigned {
    return std::isnan(value) ? 0x7f : c10::Float8_e4m3fn(std::clamp(value, -448.F, 448.F)).x;
  };
  return byte(low) | (byte(high) << 8);
}
inline void store_words(void* place, const unsigned (&words)[4]) {
  std::memcpy(place, words, sizeof(words));
}

}  // namespace tandem::detail::cuda
