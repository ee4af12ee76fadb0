// The engine's parts on their own, and what they tell an observer.
#include <torch/utils.h>

#include "engine/engine_state.h"
#include "engine/unit.h"
#include "support/twins.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

TEST(Unit, NeedsNoEngineAndIsGatheredOverItsOwnGroupInItsOwnDtype) {
  auto& state = *world().state();
  const auto where = device(world());
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto values = torch::arange(200, torch::kFloat).view({10, 20});
    const auto weight = values.clone();
    const detail::Sharding sharding(world().rank(), world().size(), 0);
    detail::Unit unit({{.tensor = weight, .dtype = dtype}},
                      {sharding, where, world().device_kind(), dtype, dtype}, {});
    unit.set_name("a lone unit", 0, "");
    const auto buffer = torch::zeros({unit.layout().bytes}, torch::dtype(at::kByte).device(where));
    const auto& parameter = unit.parameters().front();
    const auto slice = parameter.slice.cpu();  // which also waits for compute
    EXPECT_EQ(slice.scalar_type(), dtype);
    EXPECT_TRUE(slice.to(torch::kFloat)
                    .equal(values.flatten().slice(0, parameter.slot.begin, parameter.slot.end)));

    unit.gather(state, buffer, false);
    state.backend().drain();
    unit.binding().bind(buffer);
    EXPECT_TRUE(weight.to(torch::kCPU, torch::kFloat).equal(values));
  }
}

TEST(Passes, TellAnObserverOfEachCallAndGateInOrder) {
  const auto build = [](Net& net) {
    net.push(dense_layer(), true);
    net.push(dense_layer(), false);
  };
  Twins twins(build);
  auto& passes = twins.engine.state().passes();
  std::string events;
  passes.observe([&](const detail::PassEvent& event) {
    constexpr const char* kNames[] = {"pause",    "call", "return",   "end",
                                      "backward", "gate", "gradient", "done"};
    events +=
        detail::concat(kNames[static_cast<int>(event.kind)],
                       event.unit != nullptr ? std::to_string(event.unit->index()) : "",
                       std::string(event.tensors.size(), '*'), event.recomputed ? "!" : "", " ");
  });
  EXPECT_TRUE(refuses([&] { passes.observe([](const detail::PassEvent&) {}); }, {"already"}));
  twins.accumulate();
  passes.observe({});
  twins.step();
  twins.train();
  EXPECT_EQ(events,
            "pause call0* return0* end0! pause call1* return1* end1 pause backward "
            "pause gate1 gradient1* gradient1* gradient1* "
            "pause gate0 gradient0* gradient0* gradient0* done ");
}

}  // namespace
}  // namespace tandem::test
