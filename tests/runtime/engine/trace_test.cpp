#include "tandem/trace.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/shared_folder.h"
#include "support/twins.h"

namespace tandem::test {
namespace {

using Json = nlohmann::json;
using testing::ElementsAre;
using testing::Key;

TEST(Trace, ShowsEachRanksUnitsAndTransfersInAnOrderThatCanBe) {
  const SharedFolder folder;
  Twins twins(with_head);
  twins.train(through_head, 1);
  Trace trace(world());
  EXPECT_TRUE(refuses([] { const Trace second(world()); }, {"still recording"}));
  twins.accumulate(through_head);
  twins.step(false);
  trace.write(folder.path() / "trace.json");
  EXPECT_TRUE(refuses([&] { trace.write("/dev/null/trace"); }, {"cannot write"}));

  std::map<std::string, std::vector<std::string>> names;
  std::map<std::string, Json> spans;
  std::set<int> ranks;
  const auto file = Json::parse(std::ifstream(folder.path() / "trace.json"));
  for (const auto& event : file["traceEvents"]) {
    ranks.insert(event["pid"].get<int>());
    if (event["ph"] != "X" || event["pid"] != world().rank()) continue;
    names[event["cat"]].push_back(event["name"]);
    spans.emplace(event["cat"].get<std::string>() + " " + event["name"].get<std::string>(), event);
  }
  EXPECT_EQ(ranks.size(), world().size());
  EXPECT_THAT(names["forward"], ElementsAre("layer0", "layer1", "layer2", "layer3", "layer4"));
  EXPECT_THAT(names["backward"], ElementsAre("layer4", "layer3", "layer2", "layer1", "layer0"));
  EXPECT_EQ(names["update"].size(), 1);
  if (world().size() == 1) {
    EXPECT_THAT(names, ElementsAre(Key("backward"), Key("forward"), Key("step"), Key("update")));
    return;
  }
  EXPECT_THAT(names["reduce"],
              ElementsAre("layer4", "layer3", "layer2", "layer1", "layer0", "the root"));
  EXPECT_EQ(names["gather"].size(), 9);
  const auto precedes = [&](const char* first, const char* second) {
    constexpr int kRounding = 2;
    return spans.at(first)["ts"].get<int>() + spans.at(first)["dur"].get<int>() <=
           spans.at(second)["ts"].get<int>() + kRounding;
  };
  EXPECT_TRUE(precedes("gather layer3", "forward layer3"));
  EXPECT_TRUE(precedes("backward layer3", "reduce layer3"));
  EXPECT_TRUE(precedes("reduce the root", "update update"));
  EXPECT_EQ(spans.at("gather layer3")["args"]["weight_buffer"],
            spans.at("forward layer3")["args"]["weight_buffer"]);
  EXPECT_EQ(spans.at("reduce layer3")["args"]["gradient_buffer"],
            spans.at("backward layer3")["args"]["gradient_buffer"]);
}

TEST(Trace, ExposedCommunicationIsTheTimeThatComputeWaited) {
  if (world().size() == 1) GTEST_SKIP() << "one rank waits for nothing";
  Twins twins(five_layers, {.engine = {.overlap = false}});
  twins.train(straight_through, 1);
  twins.watch->before = [&](const detail::Operation& operation) {
    if (operation.kind == detail::Operation::Kind::kReduceToShard)
      twins.watch->pause(operation.lane, 40'000);
  };
  const auto start = std::chrono::steady_clock::now();
  twins.accumulate();
  const double exposed = twins.step().exposed_communication_seconds();
  EXPECT_GT(exposed, 0.1);  // five pauses, each of which may begin before the wait does
  EXPECT_LT(exposed,
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

}  // namespace
}  // namespace tandem::test
