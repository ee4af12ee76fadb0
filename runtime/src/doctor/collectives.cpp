// Whether the collectives deliver the right values on the devices, and how fast.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iomanip>
#include <span>
#include <vector>

#include "doctor/checks.h"
#include "tandem/collectives.h"
#include "world_state.h"

namespace tandem::detail::doctor {
namespace {

// Sizes of a whole operand, in floats. Values are checked at the first, which is enough for MPI and
// NCCL to take their paths for large messages. Rates are measured up to the others.
constexpr std::size_t kChecked = std::size_t{1} << 19;
constexpr std::size_t kLargestOnCpu = std::size_t{1} << 23;
constexpr std::size_t kLargestOnGpu = std::size_t{1} << 26;

/// Whole numbers that differ by rank and position, and whose sums are exact in any order.
float value_of(std::size_t rank, std::size_t position) {
  return static_cast<float>(((position * 7) + (rank * 31)) % 251);
}

std::shared_ptr<void> allocate_floats(const World& world, std::size_t count) {
  const auto tensor =
      at::empty({static_cast<std::int64_t>(count)}, at::dtype(at::kFloat).device(device(world)));
  return {std::make_shared<at::Tensor>(tensor), tensor.data_ptr()};
}

class CollectiveRunner {
 public:
  explicit CollectiveRunner(World& world)
      : state_(*world.state()),
        rank_(world.rank()),
        ranks_(world.size()),
        capacity_(world.device_kind() == DeviceKind::kCuda ? kLargestOnGpu : kLargestOnCpu),
        from_(retain(allocate_floats(world, capacity_))),
        to_(retain(allocate_floats(world, capacity_))),
        sent_(retain(state_.backend().allocate_pinned(kChecked * sizeof(float)))),
        received_(retain(state_.backend().allocate_pinned(kChecked * sizeof(float)))) {
    for (std::size_t i = 0; i < kChecked; ++i) sent_[i] = value_of(rank_, i);
  }

  /// The first wrong value on any rank, or nothing.
  std::string find_wrong_value() {
    const auto count = kChecked / ranks_;
    const auto whole = count * ranks_;
    // The values repeat, which keeps the work from growing with the ranks.
    std::vector<float> sums(251);
    for (std::size_t position = 0; position < sums.size(); ++position) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) sums[position] += value_of(rank, position);
    }
    const auto sum_at = [&](std::size_t position) { return sums[position % sums.size()]; };
    const auto last = ranks_ - 1;

    check(
        "gather", {to_, whole}, [&](Communicator& on) { gather(on, count); },
        [&](std::size_t i) { return value_of(i / count, i % count); });
    check(
        "reduce", {to_, count}, [&](Communicator& on) { reduce(on, count); },
        [&](std::size_t i) { return sum_at((rank_ * count) + i); });
    check(
        "all-to-all", {to_, whole},
        [&](Communicator& on) { on.all_to_all(from_, to_, count * sizeof(float)); },
        [&](std::size_t i) { return value_of(i / count, (rank_ * count) + (i % count)); });
    check_uneven_all_to_all(count);
    check(
        "all-reduce", {from_, whole},
        [&](Communicator& on) { on.all_reduce(from_, whole, DType::kFloat32, Reduction::kSum); },
        sum_at);
    check(
        "broadcast", {from_, whole},
        [&](Communicator& on) {
          on.broadcast(from_, whole * sizeof(float), static_cast<int>(last));
        },
        [&](std::size_t i) { return value_of(last, i); });
    return state_.host().first_failure("doctor", [&] {
      if (!wrong_value_.empty()) throw Error(wrong_value_);
    });
  }

  struct Rates {
    std::size_t bytes = 0;
    /// Bytes per second that a rank sends.
    double gather = 0;
    double reduce = 0;
  };

  /// On the largest operand that takes only a fraction of a second.
  Rates measure() {
    constexpr double kEnoughSeconds = 0.1;
    for (auto whole = kChecked;; whole = std::min(4 * whole, capacity_)) {
      const auto count = whole / ranks_;
      const auto sent = static_cast<double>(count * (ranks_ - 1) * sizeof(float));
      const double gathering = time_of([&](Communicator& on) { gather(on, count); });
      if (gathering < kEnoughSeconds && whole < capacity_) continue;
      const double reducing = time_of([&](Communicator& on) { reduce(on, count); });
      return {whole * sizeof(float), sent / gathering, sent / reducing};
    }
  }

 private:
  using Collective = std::function<void(Communicator&)>;

  // The world keeps it, since the communication stream may still be using it after an exception.
  float* retain(const std::shared_ptr<void>& memory) {
    state_.retire(memory);
    return static_cast<float*>(memory.get());
  }

  void gather(Communicator& on, std::size_t count) {
    on.all_gather(from_, to_, count, DType::kFloat32);
  }
  void reduce(Communicator& on, std::size_t count) { on.reduce_scatter(from_, to_, count); }

  void check(const char* name, std::span<const float> result, const Collective& collective,
             const std::function<float(std::size_t)>& expected) {
    auto& backend = state_.backend();
    const auto stream = backend.communication_stream();
    backend.copy(from_, sent_, kChecked * sizeof(float), stream);
    collective(state_.collective(concat("the doctor's ", name)));
    backend.copy(received_, result.data(), result.size_bytes(), stream);
    backend.drain();
    for (std::size_t i = 0; i < result.size() && wrong_value_.empty(); ++i) {
      if (received_[i] == expected(i)) continue;
      wrong_value_ = concat(name, " gave rank ", rank_, " the value ", received_[i], " at element ",
                            i, ", not ", expected(i));
    }
  }

  /// Parts have none, about a half or all of `most` floats, from the start of the receiver's share.
  void check_uneven_all_to_all(std::size_t most) {
    const auto floats = [&](std::size_t from, std::size_t to) {
      return most * ((from + (2 * to) + 1) % 3) / 2;
    };
    std::vector<ByteRange> sends;
    std::vector<ByteRange> receives;
    std::vector<float> expected;
    for (std::size_t peer = 0; peer < ranks_; ++peer) {
      sends.push_back({peer * most * sizeof(float), floats(rank_, peer) * sizeof(float)});
      receives.push_back({expected.size() * sizeof(float), floats(peer, rank_) * sizeof(float)});
      for (std::size_t i = 0; i < floats(peer, rank_); ++i)
        expected.push_back(value_of(peer, (rank_ * most) + i));
    }
    check(
        "uneven all-to-all", {to_, expected.size()},
        [&](Communicator& on) { on.all_to_all_v(from_, sends, to_, receives); },
        [&](std::size_t i) { return expected[i]; });
  }

  /// Seconds on the slowest rank, in the best of three calls. All ranks get the same.
  double time_of(const Collective& collective) {
    double best = HUGE_VAL;
    for (int call = 0; call < 3; ++call) {
      state_.host().agree("doctor");
      const auto start = Clock::now();
      collective(state_.collective("the doctor's timing"));
      state_.backend().drain();
      const std::chrono::nanoseconds taken = Clock::now() - start;
      double slowest = 0;
      for (const auto& text : state_.host().all_gather("doctor", std::to_string(taken.count())))
        slowest = std::max(slowest, std::stod(text) / 1e9);
      best = std::min(best, slowest);
    }
    return best;
  }

  WorldState& state_;
  std::size_t rank_;
  std::size_t ranks_;
  std::size_t capacity_;
  float* from_;
  float* to_;
  float* sent_;
  float* received_;
  std::string wrong_value_;
};

/// A warning if they are too low to train with.
Finding describe_rates(const World& world, const CollectiveRunner::Rates& rates) {
  Finding finding{.fact = concat(std::setprecision(3), "a rank sends ", rates.gather / 1e9,
                                 " GB/s in a gather and ", rates.reduce / 1e9,
                                 " GB/s in a reduce, of ", rates.bytes >> 20, " MiB")};
  const double slower = std::min(rates.gather, rates.reduce);
  // Gigabit Ethernet is usually the network for logging in; GPUs outrun even 10 Gbit/s.
  const double least = world.device_kind() == DeviceKind::kCuda ? 1.25e9 : 1.25e8;
  if (world.local_size() < world.size() && slower < least) {
    finding.advice =
        "Training will wait for this network. If the hosts have a faster one, name it with mpirun "
        "--mca btl_tcp_if_include NAME, NCCL_SOCKET_IFNAME or NCCL_IB_HCA; if not, shard within a "
        "host (--shard-size) and take more micro-batches in a step";
  } else if (world.device_kind() == DeviceKind::kCuda && slower < least) {
    finding.advice =
        "Training will wait for this. See that no other job uses the GPUs, and what "
        "NCCL_DEBUG=INFO says about P2P and shared memory";
  }
  if (!finding.advice.empty()) finding.verdict = Verdict::kWarning;
  return finding;
}

}  // namespace

Findings check_collectives(World& world) {
  CollectiveRunner runner(world);
  if (const auto wrong = runner.find_wrong_value(); !wrong.empty()) {
    return {{Verdict::kFailure, wrong,
             "Do not train here. Run again without that rank's host; if the fault stays, try "
             "another transport (NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1, or mpirun --mca pml ob1 "
             "--mca btl tcp,self), and tell the administrators"}};
  }
  Findings findings = {
      {.fact = "gather, reduce, even and uneven all-to-all, all-reduce and broadcast are exact"}};
  if (world.size() > 1) findings.push_back(describe_rates(world, runner.measure()));
  return findings;
}

}  // namespace tandem::detail::doctor
