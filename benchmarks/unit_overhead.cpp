// What the engine adds to a step for each unit, in stacks of 8 to 80 layers that compute next to
// nothing.
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tandem/engine.h"
#include "tandem/optim.h"

namespace unit_overhead {
namespace {

using Clock = std::chrono::steady_clock;
using torch::nn::Linear;

constexpr std::int64_t kWidth = 16;
constexpr int kRounds = 15;
constexpr int kCallsPerRound = 800;

template <typename Layer>
struct Stack : torch::nn::Module {
  template <typename Place>
  Stack(int depth, const Place& place) {
    for (int i = 0; i < depth; ++i) {
      layers.push_back(place(Linear(kWidth, kWidth)));
      register_module("layer" + std::to_string(i), layers.back());
    }
  }
  torch::Tensor loss(torch::Tensor x) {
    for (auto& layer : layers) x = layer(x);
    return x.sum();
  }

  std::vector<Layer> layers;
};

/// One depth, plain and sharded.
class Pair {
 public:
  Pair(tandem::World& world, int depth, int weight_buffers)
      : depth_(depth),
        engine_(world, {.weight_buffers = weight_buffers}),
        plain_(depth, [](Linear layer) { return layer; }),
        sharded_(depth, [&](Linear layer) { return engine_.shard(std::move(layer)); }),
        input_(torch::ones({1, kWidth})) {
    engine_.attach(sharded_);
  }

  /// Times a round of each, and keeps the difference.
  void measure() {
    tandem::SGD optimizer(engine_.parameters(), {.lr = 0});
    const double plain = time([&] {
      plain_.loss(input_).backward();
      plain_.zero_grad();
    });
    added_.push_back(time([&] {
                       engine_.backward(sharded_.loss(input_));
                       engine_.step(optimizer);
                     }) -
                     plain);
  }

  void print() {
    std::ranges::sort(added_);
    std::cout << std::fixed << std::setprecision(0) << std::setw(8) << depth_ << std::setw(20)
              << added_[added_.size() / 2] << std::setw(8) << added_.front() << " to "
              << added_.back() << '\n';
  }

 private:
  /// Microseconds for each layer of a step.
  template <typename Step>
  double time(const Step& step) const {
    step();
    const int steps = kCallsPerRound / depth_;
    const auto start = Clock::now();
    for (int i = 0; i < steps; ++i) step();
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / steps / depth_;
  }

  int depth_;
  tandem::Engine engine_;
  Stack<Linear> plain_;
  Stack<tandem::Sharded<Linear>> sharded_;
  torch::Tensor input_;
  std::vector<double> added_;
};

// The depths take turns, so that a change in the machine's load reaches them all.
void compare(tandem::World& world, bool buffer_for_each) {
  std::vector<std::unique_ptr<Pair>> pairs;
  for (const int depth : {8, 20, 40, 80})
    pairs.push_back(std::make_unique<Pair>(world, depth, buffer_for_each ? depth : 2));
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& pair : pairs) pair->measure();
  }
  if (world.rank() != 0) return;
  std::cout << (buffer_for_each ? "a weight buffer for each unit" : "two weight buffers")
            << "\n  layers  added us per unit       range\n";
  for (const auto& pair : pairs) pair->print();
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    tandem::World world(argc, argv, {.device = tandem::DeviceKind::kCpu, .threads = 1});
    compare(world, false);
    compare(world, true);
    return 0;
  });
}

}  // namespace unit_overhead
