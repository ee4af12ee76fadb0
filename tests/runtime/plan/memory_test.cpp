// The planner's peak against the allocator's, on the decoder. --cases=N draws more points.
#include <gmock/gmock.h>
#include <torch/utils.h>

#include <bit>
#include <functional>
#include <iostream>
#include <memory>
#include <random>

#include "device/host_memory.h"
#include "io/text.h"
#include "plan/plan.h"
#include "runtime/plan/measuring.h"
#include "runtime/plan/points.h"
#include "support/folder.h"
#include "support/job.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "tandem/muon.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using detail::concat;

// From the model's construction to the end of the second step, the first with optimizer state.
// Returns the bytes that are then offloaded.
std::int64_t run(const Point& point) {
  const auto& request = point.request;
  Engine engine(world(), options_for(request));
  const auto length = request.seq_len.value_or(0);
  std::optional<SequenceSplit> split;
  if (request.context_size > 1) split = {ProcessGroup(world(), request.context_size), length};
  const auto batch = [&] {
    return torch::randint(point.config.vocab_size,
                          {request.micro_batch, split ? split->part_length() : length});
  };
  const auto layers = request.plain_layers ? models::Layers::kPlain : models::Layers::kFused;
  const auto embedding_units = request.shard_embeddings == "on" ? models::EmbeddingUnits::kAlways
                                                                : models::EmbeddingUnits::kAuto;
  const auto& host = detail::HostMemory::of(*world().state());
  if (point.purpose == Purpose::kInference) {
    const torch::NoGradGuard no_grad;
    torch::manual_seed(0);
    models::Decoder model(point.config, engine, layers, 0, point.tuning, embedding_units);
    for (auto& parameter : model->parameters()) parameter.set_requires_grad(false);
    engine.attach(*model);
    const auto targets = batch();
    model->losses(model->hidden({batch()})[0], targets);
    return host.allocated();
  }
  auto model = models::build_decoder(engine, point.config,
                                     {.recompute = request.recompute,
                                      .layers = layers,
                                      .tuning = point.tuning,
                                      .embedding_units = embedding_units});
  std::unique_ptr<Optimizer> optimizer;
  if (point.purpose == Purpose::kSgd) {
    optimizer = std::make_unique<SGD>(engine.parameters(), SGDOptions{.momentum = 0.9});
  } else if (point.purpose == Purpose::kMuon) {
    optimizer = std::make_unique<Muon>(engine);
  } else {
    optimizer = std::make_unique<AdamW>(engine.parameters());
  }
  for (int step = 0; step < 2; ++step) {
    const auto count = request.global_batch.value_or(0) /
                       (request.micro_batch * request.ranks / request.context_size);
    std::vector<models::MicroBatch> together;
    for (std::int64_t done = 1; done <= count; ++done) {
      together.push_back({.tokens = batch(),
                          .targets = batch(),
                          .weights = torch::ones({request.micro_batch}),
                          .split = split});
      if (request.accumulate_by == "batch" || done == count)
        models::accumulate(engine, model, std::exchange(together, {}));
    }
    engine.step(*optimizer);
  }
  return host.allocated();
}

std::string describe(const Point& point) {
  const auto& request = point.request;
  return concat(
      "vocabulary ", point.config.vocab_size, ", ", request.micro_batch, " x ",
      request.seq_len.value_or(0), ", ", request.dtype, ", recompute ", request.recompute,
      ", buffers ", request.weight_buffers, ", shard size ", request.shard_size, ", reduce ",
      request.reduce_dtype, ", global batch ", request.global_batch.value_or(0), " by ",
      request.accumulate_by, request.plain_layers ? ", plain" : "", ", purpose ",
      static_cast<int>(point.purpose), ", LoRA rank ", point.tuning.lora_rank, ", frozen ",
      detail::join(point.tuning.freeze, " "), ", offload ", request.offload, ", state ",
      request.state_dtype, ", embedding units ", request.shard_embeddings, ", FP8 from ",
      request.fp8_min_width.value_or(0), ", ", point.config.num_experts_per_tok, " of ",
      point.config.num_experts, " experts, expert size ", request.expert_size, ", context size ",
      request.context_size);
}

at::Tensor on_all_ranks(double value) {
  auto values = torch::zeros({world().size()}, torch::kDouble);
  values[world().rank()].fill_(value);
  all_reduce(world(), values);
  return values;
}

double highest_of_ranks(double value) { return on_all_ranks(value).max().item<double>(); }

void expect_planned_peaks(int count, const std::function<Point(std::mt19937&, int)>& make_point) {
  const Folder folder;
  std::mt19937 random(world().size());
  double lowest = 0;
  double highest = 0;
  for (int number = 0; number < count; ++number) {
    Point point = make_point(random, number);
    point.request.lora_rank = point.tuning.lora_rank;
    point.request.lora_targets = point.tuning.lora_targets;
    point.request.freeze = point.tuning.freeze;
    point.request.model = folder.write("model.json", models::config_text(point.config));
    const auto plan = detail::cost::make_plan(point.request);
    const auto memory = point.expert_load > 1 ? plan.memory_with_load(point.expert_load)
                                              : plan.memory(point.purpose);
    const double predicted = memory.tensors();
    double offloaded = 0;
    double measured = peak_of([&] { offloaded = static_cast<double>(run(point)); });
    EXPECT_NEAR(memory.host, highest_of_ranks(offloaded), kTolerance * memory.host)
        << "point " << number << ", " << describe(point);
    // Ranks own different parts of the frozen weights, whose fingerprints take memory, and
    // different matrices of Muon's.
    if (point.tuning.lora_rank > 0 || !point.tuning.freeze.empty() ||
        point.purpose == Purpose::kMuon || point.expert_load > 1)
      measured = highest_of_ranks(measured);
    // What routing takes from one rank it gives to another.
    if (const int size = point.request.expert_size;
        size > 1 && point.expert_load == 1 &&
        point.config.num_experts_per_tok < point.config.num_experts) {
      EXPECT_LT(highest_of_ranks(measured),
                (1 + kTolerance) * plan.memory_with_load(size).tensors());
      measured = on_all_ranks(measured).mean().item<double>();
    }
    const double error = (predicted / measured) - 1;
    EXPECT_NEAR(error, 0, kTolerance)
        << "point " << number << ", " << describe(point) << ": " << measured << " bytes";
    lowest = std::min(lowest, error);
    highest = std::max(highest, error);
  }
  std::cout << concat("rank ", world().rank(), ": errors from ", 100 * lowest, "% to ",
                      100 * highest, "%\n");
}

TEST_F(PlannedMemory, IsWithinFivePercentOfTheAllocatorsPeak) {
  expect_planned_peaks(case_count(10),
                       [](std::mt19937& random, int /*number*/) { return draw(random, shapes()); });
}

TEST_F(PlannedMemory, HoldsForEachFamily) {
  const auto all = families();
  expect_planned_peaks(case_count(7), [&](std::mt19937& random, int number) {
    return draw(random, {all[number % all.size()]});
  });
}

TEST_F(PlannedMemory, HoldsWithLoraAndFrozenWeights) {
  auto configs = families();
  for (const auto& each : shapes()) configs.push_back(each);
  const auto all = tunings();
  expect_planned_peaks(case_count(10), [&](std::mt19937& random, int number) {
    auto point = draw(random, configs);
    point.tuning = all[number % all.size()];
    return point;
  });
}

TEST_F(PlannedMemory, HoldsWithAnAdapterOnTheHead) {
  expect_planned_peaks(case_count(10) / 5, [](std::mt19937& random, int number) {
    auto point = draw(random, {shapes()[1]});
    point.request.plain_layers = number % 2 == 1;
    point.tuning = {.lora_rank = 32, .lora_targets = {"v_proj", "lm_head"}};
    return point;
  });
}

void expect_planned_peaks_with(unsigned options) {
  expect_planned_peaks(3 + (case_count(10) / 10), [&](std::mt19937& random, int /*number*/) {
    return draw_with(options, random);
  });
}

TEST_F(PlannedMemory, HoldsInFp8) { expect_planned_peaks_with(kFp8); }

TEST_F(PlannedMemory, HoldsInFp8WithLoraAndFrozenWeights) {
  auto all = tunings();
  all.push_back({.freeze = {"k_proj", "up_proj"}});
  expect_planned_peaks(5 + (case_count(10) / 7), [&](std::mt19937& random, int number) {
    auto point = draw_with(kFp8, random);
    point.tuning = all[number % all.size()];
    return point;
  });
}

TEST_F(PlannedMemory, HoldsWithOffloading) { expect_planned_peaks_with(kOffload); }

TEST_F(PlannedMemory, HoldsWithABf16State) { expect_planned_peaks_with(kBf16State); }

TEST_F(PlannedMemory, HoldsWithUnitsOfEmbeddingAndHead) {
  expect_planned_peaks_with(kEmbeddingUnits);
}

TEST_F(PlannedMemory, HoldsWithExperts) {
  expect_planned_peaks(3 + (case_count(10) / 3), [](std::mt19937& random, int number) {
    return with_experts(draw_for_experts(0, random), random, number % 2 == 1);
  });
}

TEST_F(PlannedMemory, IsTheMeanOfTheRanksWhereSharedExpertsGetUnevenLoads) {
  expect_planned_peaks(2 + (case_count(10) / 10), [](std::mt19937& random, int number) {
    auto point = with_experts(draw_for_experts(0, random), random, true);
    point.config.num_experts_per_tok = 2 + (number % 2);
    return point;
  });
}

// Weights that small make all logits 0, and of equal logits the first expert's wins.
TEST_F(PlannedMemory, HoldsForARankThatGetsAllTokens) {
  expect_planned_peaks(2 + (case_count(10) / 10), [](std::mt19937& random, int /*number*/) {
    auto point = with_experts(draw_for_experts(0, random), random, true);
    point.config.num_experts_per_tok = 1;
    point.config.moe_intermediate_size = 192;
    point.config.initializer_range = 1e-30;
    point.request.seq_len = 128;
    point.purpose = Purpose::kAdamW;
    point.expert_load = point.request.expert_size;
    return point;
  });
}

TEST_F(PlannedMemory, HoldsWithSplitSequences) {
  expect_planned_peaks(3 + (case_count(10) / 5), [](std::mt19937& random, int number) {
    return with_split_sequences(draw(random, number % 2 == 0 ? shapes() : families()));
  });
}

TEST_F(PlannedMemory, HoldsWithMuon) {
  expect_planned_peaks(2 + (case_count(10) / 5), [](std::mt19937& random, int number) {
    return with_muon(draw_with(number % 2 == 0 ? 0 : kOffload, random));
  });
}

TEST_F(PlannedMemory, HoldsWithExpertsSplitSequencesMuonAndTheOtherOptions) {
  const auto all = tunings();
  expect_planned_peaks(3 + (case_count(10) / 3), [&](std::mt19937& random, int number) {
    auto point =
        with_experts(draw_for_experts(random() % (2 * kEmbeddingUnits), random), random, true);
    if (number % 3 == 2) point.tuning = all[number % 2 == 0 ? 0 : 3];
    return with_split_sequences(number % 2 == 0 ? with_muon(point) : point);
  });
}

// Each set of two or more in turn. Some points have another family, or are fine-tuned.
TEST_F(PlannedMemory, HoldsWithThoseOptionsTogether) {
  std::vector<unsigned> sets;
  for (unsigned set = 0; set < 2 * kEmbeddingUnits; ++set) {
    if (std::popcount(set) >= 2) sets.push_back(set);
  }
  const auto all = tunings();
  expect_planned_peaks(9 + (case_count(10) / 4), [&](std::mt19937& random, int number) {
    auto point =
        draw_with(sets[number % sets.size()], random, number % 3 == 1 ? families() : shapes());
    if (number % 4 == 3) point.tuning = all[random() % all.size()];
    return point;
  });
}

}  // namespace
}  // namespace tandem::test
