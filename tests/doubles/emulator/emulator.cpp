#include "doubles/emulator/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "tandem/error.h"

// Null unless the program has AddressSanitizer.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] void* __asan_region_is_poisoned(void* begin, std::size_t bytes);

namespace tandem::test::emulator {

Dimensions thread_index, block_index, block_size, grid_size;

namespace {

constexpr unsigned kWarp = 32;
constexpr std::size_t kStackBytes = 64 << 10;

struct Kernel {
  unsigned most_threads;
  void (*body)(const void*);
};

std::map<std::pair<std::string, std::string>, Kernel>& kernels() {
  static std::map<std::pair<std::string, std::string>, Kernel> all;
  return all;
}

// swapcontext makes a system call, and so takes twenty times as long.
using Context = std::array<void*, 5>;

[[noreturn, gnu::noinline]] void jump(Context& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noinline]] void switch_context(Context& from, Context& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

[[gnu::noinline]] void enter_context(Context& from, const ucontext_t& to) {
  if (__builtin_setjmp(from.data()) == 0) setcontext(&to);
}

enum class Stop : std::uint8_t { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack;
  Context context{};
  Stop stop = Stop::kDone;
  /// Two, since a lane may reach its next shuffle before the others have read this one's.
  std::array<float, 2> offered{};
  unsigned shuffles = 0;
};

struct Span {
  const char* begin;
  const char* end;
  std::int64_t bytes;
};

struct Machine {
  std::mutex mutex;
  Context scheduler{};
  std::vector<Fiber> fibers = std::vector<Fiber>(1024);
  bool descends = false;
  void (*body)(const void*) = nullptr;
  const void* arguments = nullptr;
  const char* fault = nullptr;
  /// By base pointer, for reading and for writing.
  std::array<std::map<const void*, Span>, 2> spans;
};

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

void stop_thread(Stop stop) {
  auto& fiber = machine().fibers[thread_index.x];
  fiber.stop = stop;
  switch_context(fiber.context, machine().scheduler);
}

[[noreturn]] void run_threads() {
  while (true) {
    machine().body(machine().arguments);
    stop_thread(Stop::kDone);
  }
}

[[noreturn]] void abandon(const std::string& cause) {
  for (auto& fiber : machine().fibers) fiber = {};
  throw Error("in block ", block_index.x, ", thread ", thread_index.x, " ", cause);
}

Stop resume(unsigned thread) {
  auto& fiber = machine().fibers[thread];
  thread_index = {thread, 0};
  if (fiber.stack) {
    switch_context(machine().scheduler, fiber.context);
  } else {
    fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
    start.uc_link = nullptr;
    makecontext(&start, run_threads, 0);
    enter_context(machine().scheduler, start);
  }
  if (const char* fault = std::exchange(machine().fault, nullptr)) abandon(fault);
  return fiber.stop;
}

unsigned in_order(unsigned step, unsigned count) {
  return machine().descends ? count - 1 - step : step;
}

/// Runs each of `count` parts once, all of which must stop alike.
template <typename Run>
Stop run_alike(unsigned count, const char* otherwise, const Run& run) {
  const Stop stop = run(in_order(0, count));
  for (unsigned step = 1; step < count; ++step) {
    if (run(in_order(step, count)) != stop) abandon(otherwise);
  }
  return stop;
}

Stop run_warp(unsigned warp) {
  const auto run_lane = [warp](unsigned lane) { return resume((warp * kWarp) + lane); };
  Stop stop = Stop::kAtShuffle;
  while (stop == Stop::kAtShuffle)
    stop = run_alike(kWarp, "misses a shuffle or barrier that its warp makes", run_lane);
  return stop;
}

void run_block() {
  while (run_alike(block_size.x / kWarp, "misses a barrier that other warps make", run_warp) !=
         Stop::kDone) {
  }
}

void run_grid() {
  const unsigned first = settings().only_last_blocks ? grid_size.x - 1 : 0;
  for (unsigned y = 0; y < grid_size.y; ++y) {
    for (unsigned x = 0; x < grid_size.x - first; ++x) {
      block_index = {first + in_order(x, grid_size.x - first), in_order(y, grid_size.y)};
      run_block();
    }
  }
}

}  // namespace

Settings& settings() {
  static Settings instance = [] {
    const char* planted = std::getenv("TANDEM_DOUBLES_PLANT");
    return Settings{.planted = planted != nullptr ? planted : ""};
  }();
  return instance;
}

std::map<std::string, Tally>& tallies() {
  static std::map<std::string, Tally> all;
  return all;
}

std::vector<doubles::Range> launch(const std::string& symbol, Dimensions grid, unsigned threads,
                                   const void* arguments) {
  auto& state = machine();
  const std::scoped_lock lock(state.mutex);
  auto kernel = kernels().find({settings().planted, symbol});
  if (kernel == kernels().end()) kernel = kernels().find({"", symbol});
  if (kernel == kernels().end()) throw Error("it was not compiled for the host");
  if (threads == 0 || threads % kWarp != 0 || threads > kernel->second.most_threads ||
      grid.x == 0 || grid.x > 0x7fffffff || grid.y == 0 || grid.y > 0xffff) {
    throw Error("it cannot run as ", grid.x, " by ", grid.y, " blocks of ", threads);
  }
  const auto most = settings().most_blocks;
  grid_size = most > 0 ? Dimensions{std::min(grid.x, most), std::min(grid.y, most)} : grid;
  block_size = {threads, 1};
  state.body = kernel->second.body;
  state.arguments = arguments;
  state.spans = {};
  auto& tally = tallies()[symbol];
  const auto order = settings().order;
  state.descends =
      order == Order::kAlternating ? tally.launches % 2 == 1 : order == Order::kDescending;
  ++tally.launches;
  run_grid();

  std::vector<doubles::Range> ranges;
  for (const bool writes : {false, true}) {
    for (const auto& [base, span] : state.spans[writes ? 1 : 0]) {
      ranges.push_back({span.begin, static_cast<std::size_t>(span.end - span.begin), writes});
      tally.bytes += std::min(span.bytes, span.end - span.begin);
    }
  }
  return ranges;
}

bool add_kernel(const char* planted, const char* symbol, unsigned most_threads,
                void (*body)(const void*)) noexcept {
  return kernels().insert({{planted, symbol}, {most_threads, body}}).second;
}

void synchronize_block() { stop_thread(Stop::kAtBarrier); }

float exchange_in_warp(float value, int lane_mask) {
  auto& fibers = machine().fibers;
  const unsigned thread = thread_index.x;
  // The lanes of a warp have made equally many, since they always stop alike.
  const unsigned turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = value;
  stop_thread(Stop::kAtShuffle);
  return fibers[thread ^ lane_mask].offered[turn];
}

void access(const void* base, const void* place, std::size_t bytes, std::size_t alignment,
            bool writes) {
  if (base == nullptr) fail("follows a null pointer");
  if (reinterpret_cast<std::uintptr_t>(place) % alignment != 0) fail("makes a misaligned access");
  if (place < base || (__asan_region_is_poisoned != nullptr &&
                       __asan_region_is_poisoned(const_cast<void*>(place), bytes) != nullptr)) {
    fail("reaches outside a tensor");
  }
  const auto* begin = static_cast<const char*>(place);
  auto& span =
      machine().spans[writes ? 1 : 0].try_emplace(base, Span{begin, begin, 0}).first->second;
  span = {std::min(span.begin, begin), std::max(span.end, begin + bytes),
          span.bytes + static_cast<std::int64_t>(bytes)};
}

void fail(const char* cause) {
  machine().fault = cause;
  jump(machine().scheduler);
}

}  // namespace tandem::test::emulator
