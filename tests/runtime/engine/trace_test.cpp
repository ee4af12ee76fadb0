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

bool ends_before(const Json& first, const Json& second) {
  constexpr int kRounding = 2;
  return first["ts"].get<int>() + first["dur"].get<int>() <= second["ts"].get<int>() + kRounding;
}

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
    return ends_before(spans.at(first), spans.at(second));
  };
  EXPECT_TRUE(precedes("gather layer3", "forward layer3"));
  EXPECT_TRUE(precedes("backward layer3", "reduce layer3"));
  EXPECT_TRUE(precedes("reduce the root", "update update"));
  EXPECT_EQ(spans.at("gather layer3")["args"]["weight_buffer"],
            spans.at("forward layer3")["args"]["weight_buffer"]);
  EXPECT_EQ(spans.at("reduce layer3")["args"]["gradient_buffer"],
            spans.at("backward layer3")["args"]["gradient_buffer"]);
}

TEST(Trace, ShowsEachOffloadedChunkOnItsWayThroughABuffer) {
  const SharedFolder folder;
  Twins twins(five_layers, {.engine = {.offload = Offload::kOptimizer, .offload_chunk = 64}});
  twins.train(straight_through, 1);
  Trace trace(world());
  twins.accumulate();
  const auto stats = twins.step(false);
  trace.write(folder.path() / "trace.json");

  std::map<std::string, std::vector<Json>> spans;
  std::map<int, std::string> lanes;
  const auto file = Json::parse(std::ifstream(folder.path() / "trace.json"));
  for (const auto& event : file["traceEvents"]) {
    if (event["pid"] != world().rank()) continue;
    if (event["name"] == "thread_name") lanes[event["tid"]] = event["args"]["name"];
    if (event["ph"] == "X") spans[event["cat"]].push_back(event);
  }
  ASSERT_EQ(spans["update"].size(), 1);
  const auto chunks = spans["chunk"].size();
  ASSERT_GE(chunks, 5);
  ASSERT_EQ(spans["upload"].size(), chunks);
  ASSERT_EQ(spans["download"].size(), chunks);
  for (std::size_t i = 0; i < chunks; ++i) {
    const auto& upload = spans["upload"][i];
    const auto& chunk = spans["chunk"][i];
    const auto& download = spans["download"][i];
    EXPECT_EQ(lanes[upload["tid"]], "upload");
    EXPECT_EQ(lanes[chunk["tid"]], "compute");
    EXPECT_EQ(lanes[download["tid"]], "download");
    for (const auto* span : {&upload, &chunk, &download}) {
      EXPECT_EQ(span->at("name"), chunk["name"]);
      EXPECT_EQ(span->at("args")["offload_buffer"], i % 3);
    }
    EXPECT_TRUE(ends_before(upload, chunk));
    EXPECT_TRUE(ends_before(chunk, download));
    EXPECT_TRUE(i < 3 || ends_before(spans["download"][i - 3], upload));
  }
  EXPECT_TRUE(world().size() > 1 || stats.exposed_communication_seconds() == 0);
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
