// The planner's peak against the allocator's, on the decoder. --cases=N draws more points.
#include <gmock/gmock.h>
#include <torch/utils.h>

#include <bit>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>

#include "device/host_memory.h"
#include "io/divisors.h"
#include "io/text.h"
#include "plan/plan.h"
#include "runtime/plan/measuring.h"
#include "support/folder.h"
#include "support/job.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "tandem/muon.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using detail::concat;
using detail::cost::Purpose;

struct Point {
  models::DecoderConfig config;
  tool::PlanRequest request;
  Purpose purpose = Purpose::kAdamW;
  models::Tuning tuning;
  /// Of the busiest rank, where that is known.
  double expert_load = 1;
};

// Between them, the peak falls in the loss, in a block's backward and in the embedding's.
std::vector<models::DecoderConfig> shapes() {
  // vocabulary, width, feed-forward, layers, heads, key-value heads, head size
  return {{256, 128, 352, 4, 4, 2, 32},
          {2000, 64, 160, 2, 4, 4, 16},
          {.vocab_size = 1501,
           .hidden_size = 96,
           .intermediate_size = 250,
           .num_hidden_layers = 3,
           .num_attention_heads = 6,
           .num_key_value_heads = 2,
           .head_dim = 16,
           .tie_word_embeddings = true,
           .qkv_bias = true},
          {.vocab_size = 50,
           .hidden_size = 64,
           .intermediate_size = 96,
           .num_hidden_layers = 6,
           .num_attention_heads = 4,
           .num_key_value_heads = 1,
           .head_dim = 32,
           .sliding_window = 24},
          {100, 256, 704, 2, 4, 4, 64}};
}

std::vector<models::DecoderConfig> families() {
  const auto family = [](const char* type, const char* more) {
    return models::parse_config(concat(R"({"model_type": ")", type, R"(", "vocab_size": 700,
        "hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 4, "pad_token_id": 0,
        "num_attention_heads": 6, "num_key_value_heads": 2)",
                                       more, "}"));
  };
  return {family("qwen3", R"(, "head_dim": 32)"),
          family("gemma3_text", R"(, "head_dim": 32, "sliding_window": 24,
              "sliding_window_pattern": 2, "final_logit_softcapping": 30)"),
          family("smollm3", ""),
          family("olmo2", ""),
          family("olmo3", R"(, "sliding_window": 24)"),
          family("granite", R"(, "embedding_multiplier": 12, "residual_multiplier": 0.25,
              "logits_scaling": 8)"),
          family("phi3", R"(, "partial_rotary_factor": 0.75)")};
}

std::vector<models::Tuning> tunings() {
  return {{.lora_rank = 16},
          {.lora_rank = 40, .lora_targets = {"o_proj", "*up_proj"}},
          {.lora_rank = 4, .freeze = {"layers.0", "lora_A"}},
          {.freeze = {"embed_tokens", "layers.0"}},
          {.freeze = {"mlp", "*norm"}}};
}

// The same on all ranks.
Point draw(std::mt19937& random, const std::vector<models::DecoderConfig>& configs) {
  const auto pick = [&]<typename Value>(const std::vector<Value>& values) {
    return values[random() % values.size()];
  };
  const int ranks = world().size();
  Point point{.config = pick(configs)};
  const int layers = static_cast<int>(point.config.num_hidden_layers);
  point.request = {.ranks = ranks,
                   .seq_len = pick(std::vector{8, 50, 128}),
                   .micro_batch = pick(std::vector{1, 2, 4}),
                   .dtype = pick(std::vector{"fp32", "bf16", "fp16"}),
                   .recompute = pick(std::vector{0, layers / 2, layers}),
                   .weight_buffers = pick(std::vector{2, 3, layers}),
                   .shard_size = pick(detail::divisors_of(ranks)),
                   .reduce_dtype = pick(std::vector{"fp32", "bf16"}),
                   .plain_layers = random() % 3 == 0,
                   .accumulate_by = pick(std::vector{"batch", "layer"})};
  point.request.global_batch = point.request.micro_batch * ranks * pick(std::vector{1, 2, 3});
  point.purpose =
      pick(std::vector{Purpose::kAdamW, Purpose::kAdamW, Purpose::kSgd, Purpose::kInference});
  return point;
}

enum Option : std::uint8_t { kFp8 = 1, kOffload = 2, kBf16State = 4, kEmbeddingUnits = 8 };

Point draw_with(unsigned options, std::mt19937& random,
                std::vector<models::DecoderConfig> configs = shapes()) {
  if ((options & kEmbeddingUnits) != 0)
    std::erase_if(configs, [](const auto& config) { return config.tie_word_embeddings; });
  auto point = draw(random, configs);
  auto& request = point.request;
  if ((options & kFp8) != 0) {
    request.dtype = "fp8";
    request.fp8_min_width = random() % 3 == 0 ? 100 : 0;
    request.plain_layers = false;
  }
  if ((options & kOffload) != 0) request.offload = "optimizer";
  if ((options & kBf16State) != 0) request.state_dtype = "bf16";
  if ((options & kEmbeddingUnits) != 0) request.shard_embeddings = "on";
  return point;
}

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

// The planner takes routing to be even. Where experts are shared out, it is so only if each token
// goes to all of them.
Point with_experts(Point point, std::mt19937& random, bool are_shared) {
  auto& config = point.config;
  config.num_experts = are_shared ? std::lcm(world().size(), 6) : 11;
  config.num_experts_per_tok = are_shared ? config.num_experts : 1 + (random() % 4);
  config.moe_intermediate_size = 16 * (1 + (random() % 3));
  config.norm_topk_prob = random() % 2 == 0;
  config.router_aux_loss_coef = random() % 2 == 0 ? 0.01 : 0;
  if (!are_shared) return point;
  point.request.shard_size = world().size();
  auto sizes = detail::divisors_of(world().size());
  if (sizes.size() > 1) std::erase(sizes, 1);
  point.request.expert_size = sizes[random() % sizes.size()];
  return point;
}

// The largest group that the heads allow. A length of 50 needs padding on 3 and on 4 ranks.
Point with_split_sequences(Point point) {
  auto& request = point.request;
  request.context_size =
      static_cast<int>(std::gcd(point.config.num_attention_heads, request.ranks));
  request.global_batch = request.global_batch.value_or(0) / request.context_size;
  if (point.purpose == Purpose::kInference) point.purpose = Purpose::kAdamW;
  return point;
}

Point with_muon(Point point) {
  point.purpose = Purpose::kMuon;
  point.request.optimizer = "muon";
  return point;
}

Point draw_for_experts(unsigned options, std::mt19937& random) {
  return draw_with(options, random, {families()[0]});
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
