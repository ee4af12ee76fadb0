#include "cost/advice.h"

#include <gmock/gmock.h>

#include <sstream>

#include "cost/memory.h"
#include "io/text.h"
#include "plan/plan.h"

namespace tandem::test {
namespace {

using detail::cost::make_plan;

/// `request`, with the trainer's flags in `changes` added.
tool::PlanRequest with_flags(tool::PlanRequest request, const std::vector<std::string>& changes) {
  std::istringstream words(detail::join(changes, " "));
  for (std::string flag, value; words >> flag >> value;) {
    if (flag == "--recompute") {
      request.recompute = value == "all" ? 1000 : std::stoi(value);
    } else if (flag == "--micro-batch") {
      request.micro_batch = std::stoi(value);
    } else if (flag == "--lora-rank") {
      request.lora_rank = std::stoi(value);
    } else if (flag == "--global-batch") {
      request.global_batch = std::stoi(value);
    } else if (flag == "--shard-size") {
      request.shard_size = std::stoi(value);
    } else if (flag == "--expert-size") {
      request.expert_size = std::stoi(value);
    } else if (flag == "--context-size") {
      request.context_size = std::stoi(value);
    } else if (flag == "--weight-buffers") {
      request.weight_buffers = std::stoi(value);
    } else if (flag == "--reduce-dtype") {
      request.reduce_dtype = value;
    } else if (flag == "--accumulate-by") {
      request.accumulate_by = value;
    } else if (flag == "--offload") {
      request.offload = value;
    } else if (flag == "--state-dtype") {
      request.state_dtype = value;
    } else if (flag == "--dtype") {
      request.dtype = value;
    } else if (flag == "--shard-embeddings") {
      request.shard_embeddings = value;
    } else {
      EXPECT_EQ(flag, "without");
      EXPECT_EQ(value, "--plain-layers");
      request.plain_layers = false;
    }
  }
  return request;
}

bool plan_fits(const tool::PlanRequest& request) {
  const auto plan = make_plan(request);
  return plan.memory(detail::cost::Purpose::kAdamW).fits(plan.cluster);
}

tool::PlanRequest on_h100s(const char* model, int ranks, std::int64_t micro_batch) {
  return {.model = model,
          .ranks = ranks,
          .seq_len = 8192,
          .micro_batch = micro_batch,
          .global_batch = 8 * ranks,
          .gpu = "h100"};
}

TEST(Advice, EverySetOfFlagsThatItNamesFitsByThePlanner) {
  std::vector requests(7, on_h100s("llama3-8b", 8, 4));
  requests[1].plain_layers = true;
  requests[2].accumulate_by = "layer";
  requests[2].weight_buffers = 32;
  requests[3].shard_size = 2;
  requests[3].reduce_dtype = "bf16";
  requests[4].dtype = "fp8";
  requests[5].shard_embeddings = "off";
  requests[6] = on_h100s("llama3-8b", 1, 1);
  for (const auto& request : requests) {
    ASSERT_FALSE(plan_fits(request));
    const auto plan = make_plan(request);
    const auto remedies = find_remedies(plan.model, plan.job, plan.cluster);
    ASSERT_GE(remedies.size(), 2);
    for (const auto& remedy : remedies) {
      const auto changed = with_flags(request, remedy.changes);
      EXPECT_TRUE(plan_fits(changed)) << detail::join(remedy.changes, " ");
      EXPECT_DOUBLE_EQ(make_plan(changed).step.seconds, remedy.seconds);
    }
    EXPECT_THAT(
        advise(plan.model, plan.job, plan.cluster),
        testing::AllOf(testing::HasSubstr("has 79.00 GiB"), testing::HasSubstr("activations "),
                       testing::HasSubstr(detail::join(remedies[0].changes, " "))));
  }
}

TEST(Advice, ASmallerMicroBatchComesBeforeTheFewestRecomputedLayers) {
  const auto plan = make_plan(on_h100s("llama3-8b", 8, 2));
  auto cluster = plan.cluster;
  cluster.memory = 60e9;
  const auto remedies = find_remedies(plan.model, plan.job, cluster);
  ASSERT_EQ(remedies.size(), 2);
  EXPECT_THAT(remedies[0].changes, testing::ElementsAre("--micro-batch 1"));
  EXPECT_THAT(
      remedies[1].changes,
      testing::ElementsAre(detail::concat(
          "--recompute ", fewest_recomputed(plan.workload, plan.job, cluster).value_or(0))));
}

std::vector<std::string> flags_that_fit(const detail::cost::Plan& plan) {
  std::vector<std::string> flags;
  for (const auto& remedy : find_remedies(plan.model, plan.job, plan.cluster))
    flags.push_back(detail::join(remedy.changes, " "));
  return flags;
}

TEST(Advice, OnlyAsManyLayersAreRecomputedAsTheSmallestMicroBatchNeeds) {
  auto request = on_h100s("llama3-8b", 1, 2);
  const auto named = flags_that_fit(make_plan(request));
  request.micro_batch = 1;
  request.state_dtype = "bf16";
  EXPECT_THAT(named, testing::Contains(detail::concat(
                         "--state-dtype bf16 --recompute ",
                         make_plan(request).fewest_recomputed.value_or(0), " --micro-batch 1")));
}

TEST(Advice, OffloadingIsNotNamedIfTheHostHasNoRoomAndMoreRanksThenKeepTheArithmetic) {
  auto plan = make_plan(on_h100s("llama3-8b", 1, 1));
  EXPECT_THAT(flags_that_fit(plan), testing::Contains("--offload optimizer"));
  plan.cluster.host_memory = 32e9;
  EXPECT_THAT(flags_that_fit(plan),
              testing::ElementsAre(testing::StartsWith("--state-dtype bf16")));
  EXPECT_THAT(advise(plan.model, plan.job, plan.cluster),
              testing::HasSubstr(
                  "changes the arithmetic)\nWith the same arithmetic it would fit on 2 ranks"));
}

TEST(Advice, UnitsOfEmbeddingAndHeadAreNamedIfTheyAreTurnedOffAndWouldBeEnough) {
  auto request = on_h100s("llama3-70b", 256, 1);
  request.seq_len = 2048;
  request.global_batch = 256;
  request.memory = make_plan(request).memory(detail::cost::Purpose::kAdamW).total();
  request.shard_embeddings = "off";
  EXPECT_THAT(flags_that_fit(make_plan(request)), testing::Contains("--shard-embeddings on"));
}

TEST(Advice, OffloadingBesideOtherUnitsIsSaidToChangeTheSums) {
  auto request = on_h100s("llama3-70b", 64, 1);
  request.recompute = 80;
  request.offload = "optimizer";
  request.memory = make_plan(request).memory(detail::cost::Purpose::kAdamW).total();
  request.offload = "none";
  request.shard_embeddings = "off";
  const auto plan = make_plan(request);
  EXPECT_THAT(advise(plan.model, plan.job, plan.cluster),
              testing::ContainsRegex("--offload optimizer --shard-embeddings on  [^\n]*; changes "
                                     "the order of fp32 sums"));
}

TEST(Advice, ATrainerOnAFewGpusOfANodeMayTakeMoreOfThemButTheyShareItsHost) {
  auto plan = make_plan(on_h100s("llama3-8b", 3, 1));
  plan.cluster.memory = 24.0 * (1 << 30);
  plan.cluster.ranks_per_node = 3;
  const auto larger_with = [&](double host_bytes) {
    plan.cluster.host_memory = host_bytes / 3;
    return find_more_ranks(plan.model, plan.job, plan.cluster).value_or(detail::cost::Remedy()).job;
  };
  EXPECT_LT(larger_with(100e9).ranks, 6);
  EXPECT_TRUE(larger_with(100e9).offloads);
  EXPECT_EQ(larger_with(90e9).ranks, 16);  // the state is 96 GB
}

TEST(Advice, WhereNoFlagsHelpItNamesTheRanksThatWould) {
  auto request = on_h100s("llama3-70b", 4, 2);
  request.global_batch = 8;  // too few for the ranks that it needs
  request.seq_len = 512;     // and too short for splitting to help
  request.memory = 64.0 * (1 << 30);
  const auto plan = make_plan(request);
  EXPECT_THAT(find_remedies(plan.model, plan.job, plan.cluster), testing::IsEmpty());
  const auto larger =
      find_more_ranks(plan.model, plan.job, plan.cluster).value_or(detail::cost::Remedy());
  request.ranks = larger.job.ranks;
  EXPECT_TRUE(plan_fits(with_flags(request, larger.changes)));
  request.ranks -= plan.cluster.ranks_per_node;
  EXPECT_FALSE(
      plan_fits(with_flags(request, {"--recompute all", "--micro-batch 1", "--offload optimizer",
                                     detail::concat("--global-batch ", request.ranks)})));
  EXPECT_THAT(advise(plan.model, plan.job, plan.cluster),
              testing::HasSubstr(detail::concat("It would fit on ", larger.job.ranks)));
}

TEST(Advice, WhereOnlyLoraFitsTheseRanksItIsNamedLast) {
  auto request = on_h100s("llama3-70b", 4, 2);
  const auto text_for = [](const tool::PlanRequest& each) {
    const auto plan = make_plan(each);
    return advise(plan.model, plan.job, plan.cluster);
  };
  const auto text = text_for(request);
  const auto start = text.find("--lora-rank 16");
  ASSERT_NE(start, std::string::npos) << text;
  EXPECT_LT(text.find("It would fit on "), start);
  EXPECT_TRUE(plan_fits(with_flags(request, {text.substr(start, text.rfind('(') - start)})));

  request.lora_rank = 16;
  EXPECT_THAT(text_for(request), testing::AllOf(testing::HasSubstr("It would fit with"),
                                                testing::Not(testing::HasSubstr("--lora-rank"))));
  EXPECT_THAT(text_for(on_h100s("llama3-8b", 8, 4)),
              testing::Not(testing::HasSubstr("--lora-rank")));
}

TEST(Advice, ARunThatShouldHaveFittedIsToldSoAndGetsFlagsThatSaveATenth) {
  const auto plan = make_plan(on_h100s("llama3-8b", 8, 1));
  EXPECT_THAT(
      advise(plan.model, plan.job, plan.cluster),
      testing::AllOf(testing::HasSubstr("another process"), testing::HasSubstr("--recompute ")));
}

TEST(Advice, ARunThatFitsOnlyWithEvenRoutingGetsFlagsThatLeaveRoomForTwiceTheLoad) {
  auto request = on_h100s("qwen3-30b-a3b", 8, 2);
  request.expert_size = 8;
  auto plan = make_plan(request);
  request.recompute = fewest_recomputed(plan.workload, plan.job, plan.cluster).value_or(0);
  ASSERT_TRUE(plan_fits(request));
  plan = make_plan(request);
  EXPECT_THAT(advise(plan.model, plan.job, plan.cluster),
              testing::AllOf(testing::HasSubstr("what follows leaves room for that"),
                             testing::Not(testing::HasSubstr("another process"))));
  const auto remedies = find_remedies(plan.model, plan.job, plan.cluster);
  ASSERT_FALSE(remedies.empty());
  for (const auto& remedy : remedies) {
    const auto changed = make_plan(with_flags(request, remedy.changes));
    EXPECT_TRUE(
        changed.memory_with_load(changed.job.expert_size == 1 ? 1 : 2).fits(changed.cluster))
        << detail::join(remedy.changes, " ");
  }
}

TEST(Advice, AGpusMemoryIsThatInLibtorchsMessageOrElseThePublishedOne) {
  const auto gib = [](const char* name, const char* message) {
    return detail::cost::exhausted_gpu(name, message, true, 8).memory / (1 << 30);
  };
  EXPECT_EQ(gib("NVIDIA L4", "GPU 0 has a total capacity of 22.25 GiB of which 1.00 GiB is free"),
            22.25);
  EXPECT_EQ(gib("NVIDIA H200", "out of memory"), 139);
}

}  // namespace
}  // namespace tandem::test
