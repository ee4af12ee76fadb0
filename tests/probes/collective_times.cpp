// usage: probe collective-times cpu|cuda SECONDS BYTES...
// Times the engine's collectives on buffers of these sizes, and prints a line of JSON for each.
#include <torch/types.h>

#include <algorithm>
#include <ctime>
#include <functional>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "probes.h"
#include "tandem/collectives.h"
#include "tandem/train/flag_parser.h"
#include "world_state.h"

namespace collective_times {
namespace {

using tandem::detail::Clock;
using tandem::detail::Communicator;
using tandem::detail::DType;
using tandem::detail::Seconds;

using Collective = std::function<void(Communicator&)>;

constexpr int kRounds = 5;

struct Time {
  double elapsed = 0;
  /// What the process spent on cores, and so takes from compute on the CPU.
  double on_cores = 0;
};

/// Of one call among `calls` in a row, on the slowest rank.
Time time_calls(tandem::World& world, const char* name, const Collective& collective, int calls) {
  auto& state = *world.state();
  world.barrier();
  const auto start = Clock::now();
  const auto start_on_cores = std::clock();
  for (int call = 0; call < calls; ++call) collective(state.collective(name));
  state.backend().drain();
  const auto times =
      torch::tensor({Seconds(Clock::now() - start).count(),
                     static_cast<double>(std::clock() - start_on_cores) / CLOCKS_PER_SEC},
                    torch::kDouble);
  tandem::all_reduce(world, times, tandem::ReduceOp::kMax);
  return {times[0].item<double>() / calls, times[1].item<double>() / calls};
}

void measure(tandem::World& world, std::int64_t bytes, double seconds) {
  const auto count = std::max<std::int64_t>(1, bytes / 4 / world.size());
  const auto buffer = torch::zeros({count * world.size()}, tandem::device(world));
  const auto shard = torch::zeros({count}, tandem::device(world));
  shard.sum().item<float>();  // waits until a GPU has filled them
  auto* whole = buffer.data_ptr<float>();
  auto* part = shard.data_ptr<float>();

  const auto report = [&](const char* name, const Collective& collective) {
    time_calls(world, name, collective, 1);  // makes the connections
    const double once = time_calls(world, name, collective, 1).elapsed;
    const auto calls = static_cast<int>(std::clamp(seconds / kRounds / once, 2.0, 1000.0));
    std::vector<Time> times(kRounds);
    for (auto& time : times) time = time_calls(world, name, collective, calls);
    std::ranges::sort(times, {}, &Time::elapsed);
    if (world.rank() != 0) return;
    std::cout << R"({"collective": ")" << name << R"(", "bytes": )" << buffer.nbytes()
              << R"(, "seconds": )" << times[kRounds / 2].elapsed << R"(, "core_seconds": )"
              << times[kRounds / 2].on_cores << "}\n";
  };
  report("gather", [&](Communicator& on) { on.all_gather(part, whole, count, DType::kFloat32); });
  report("reduce", [&](Communicator& on) { on.reduce_scatter(whole, part, count); });
  report("all-reduce", [&](Communicator& on) {
    on.all_reduce(whole, buffer.numel(), DType::kFloat32, tandem::detail::Reduction::kSum);
  });
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() < 3 || (words[0] != "cpu" && words[0] != "cuda"))
      throw tandem::Error("usage: probe collective-times cpu|cuda SECONDS BYTES...");
    const auto seconds = tandem::train::parse_number("SECONDS", words[1], 0.0, 600.0);
    using Kind = tandem::DeviceKind;
    tandem::World world(MPI_COMM_WORLD, {.device = words[0] == "cpu" ? Kind::kCpu : Kind::kCuda});
    for (const auto& word : std::span(words).subspan(2)) {
      measure(world,
              tandem::train::parse_number("BYTES", word, std::int64_t{1}, std::int64_t{1} << 34),
              seconds);
    }
    return 0;
  });
}

}  // namespace collective_times
