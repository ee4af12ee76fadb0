// What the engine hands to NCCL is what the race checker's model launches, and has no fault.
#include "runtime/schedule/launch_order.h"

#include <c10/util/ScopeExit.h>

#include <sstream>

#include "doubles/device_model.h"
#include "engine/engine_state.h"
#include "io/text.h"
#include "runtime/schedule/rank_model.h"
#include "support/exchanges.h"
#include "support/twins.h"
#include "tandem/expert_weights.h"
#include "tandem/freeze.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

constexpr int kBlocks = 4;
constexpr std::int64_t kStackedExperts = 12;

// Two all-to-alls among the experts' ranks, and then two in `other`.
Layer sparse_block(const ProcessGroup& other, bool freezes_experts) {
  auto layer = dense_layer([other](LayerImpl& self, const Tensors& in) {
    const auto experts = [&](const Tensor& rows) { return rows * self["experts"].sum(0); };
    const auto group = expert_group(self["experts"]);
    const auto x = dense(self, in[0]);
    const auto mixed = group ? compute_elsewhere(*group, x, experts) : experts(x);
    return Tensors{compute_elsewhere(other, mixed, [](const Tensor& rows) { return rows.tanh(); })};
  });
  const auto experts = layer->add("experts", {kStackedExperts, kWidth});
  mark_experts(experts);
  if (freezes_experts) freeze(experts);
  return layer;
}

UnitModel model_of_block(const ProcessGroup& other, bool freezes_experts, int expert_size) {
  const detail::Group others{other.stride(), other.size()};
  UnitModel block{.trained = {{kWidth * (kWidth + 2), 4}},
                  .all_to_alls = {{1, expert_size}, {1, expert_size}, others, others}};
  (freezes_experts ? block.frozen : block.trained).push_back({kStackedExperts * kWidth, 4, true});
  return block;
}

std::vector<Launches> from_all_ranks(const Launches& own) {
  std::string text;
  for (const auto& [call, unit, members, stream] : own)
    text += detail::concat(call, ' ', unit, ' ', stream, ' ', detail::join(members, " "), '\n');
  std::vector<Launches> ranks;
  for (const auto& each : world().state()->host().all_gather("a test's launches", text)) {
    std::istringstream lines(each);
    ranks.emplace_back();
    for (std::string line; std::getline(lines, line);) {
      auto& launch = ranks.back().emplace_back();
      std::istringstream words(line);
      words >> launch.call >> launch.unit >> launch.stream;
      for (int member = 0; words >> member;) launch.members.push_back(member);
    }
  }
  return ranks;
}

// The budget recomputes all of the first step, none of the second, and for one rank all of the
// third.
void expect_launches_of_the_model(EngineOptions options, const ProcessGroup& other) {
  using Kind = detail::Operation::Kind;
  options.memory_budget = 1 << 30;
  Engine engine(world(), options);
  torch::manual_seed(1);
  Net net(&engine, false, torch::kFloat);
  JobModel job{world().size(), options.shard_size, options.expert_size};
  for (int block = 0; block < kBlocks; ++block) {
    net.push(sparse_block(other, block == 2));
    job.units.push_back(model_of_block(other, block == 2, options.expert_size));
  }
  net.add("gain", {kWidth});
  job.units.push_back({.trained = {{kWidth, 4}}});
  engine.attach(net);
  AdamW optimizer(engine.parameters());
  job.options = engine.state().passes().schedule_options();
  RankModel model(job, world().rank());
  const auto attached = std::ssize(model.launches());

  Launches real;
  int bound = -1;
  int served = -1;
  Watch watch(engine);
  watch.before = [&](const detail::Operation& operation) {
    if (operation.kind == Kind::kBind && operation.unit < kBlocks) bound = operation.unit;
    if (operation.kind == Kind::kUnbind) bound = -1;
    served = operation.lane == detail::Lane::kCommunication ? operation.unit : -1;
  };
  doubles::collective_hook() = [&](const char* call, const std::vector<int>& members, int stream) {
    real.push_back({call, served >= 0 ? served : bound, members, stream});
  };
  const auto unhook = c10::make_scope_exit([] { doubles::collective_hook() = {}; });
  for (int step = 0; step < 3; ++step) {
    for (int micro = 0; micro < 2; ++micro) {
      const auto x = net.input(step == 2 && is_last_rank() ? 8 : 4);
      engine.backward(score(net.through(x * net["gain"])));
      // Without all-to-alls the ranks decide alone, and launch the same either way.
      for (int block = 0; block < kBlocks; ++block) model.call(block, step != 1);
      model.backward();
    }
    engine.step(optimizer);
    model.step();
  }

  EXPECT_EQ(find_order_fault(from_all_ranks(real)), std::nullopt);
  Launches expected(model.launches().begin() + attached, model.launches().end());
  std::erase_if(expected, [](const Launch& launch) { return launch.stream == Launch::kHost; });
  for (auto& launch : real) launch.stream = RankModel::kStream;
  EXPECT_EQ(detail::join(real, "\n"), detail::join(expected, "\n"));
}

TEST(LaunchOrder, OfTheEngineIsThatOfTheCheckersModel) {
  const auto groups = all_groups();
  std::size_t number = 0;
  for (const int shard_size : detail::divisors_of(world().size())) {
    for (const int expert_size : detail::divisors_of(shard_size)) {
      for (const bool is_plain : {true, false}) {
        SCOPED_TRACE(detail::concat(shard_size, " ", expert_size, " ", is_plain));
        EngineOptions options{.shard_size = shard_size, .expert_size = expert_size};
        if (!is_plain) {
          options.weight_buffers = 3;
          options.reduce_dtype = torch::kBFloat16;
          options.register_buffers = true;
          options.offload = Offload::kOptimizer;
        }
        expect_launches_of_the_model(options, groups[++number % groups.size()]);
      }
    }
  }
}

}  // namespace
}  // namespace tandem::test
