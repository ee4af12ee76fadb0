// The planner's peak against the allocator's, on the decoder. --cases=N draws more points.
#include <gmock/gmock.h>
#include <torch/utils.h>

#include <iostream>
#include <random>

#include "plan/plan.h"
#include "runtime/plan/measuring.h"
#include "support/folder.h"
#include "support/job.h"
#include "tandem/models.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using detail::concat;
using detail::cost::Purpose;

struct Point {
  models::DecoderConfig config;
  tool::PlanRequest request;
  Purpose purpose = Purpose::kAdamW;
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

// The same on all ranks.
Point draw(std::mt19937& random) {
  const auto pick = [&]<typename Value>(const std::vector<Value>& values) {
    return values[random() % values.size()];
  };
  const int ranks = world().size();
  std::vector<int> divisors;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0) divisors.push_back(size);
  }
  Point point{.config = pick(shapes())};
  const int layers = static_cast<int>(point.config.num_hidden_layers);
  point.request = {.ranks = ranks,
                   .seq_len = pick(std::vector{8, 50, 128}),
                   .micro_batch = pick(std::vector{1, 2, 4}),
                   .dtype = pick(std::vector{"fp32", "bf16", "fp16"}),
                   .recompute = pick(std::vector{0, layers / 2, layers}),
                   .weight_buffers = pick(std::vector{2, 3, layers}),
                   .shard_size = pick(divisors),
                   .reduce_dtype = pick(std::vector{"fp32", "bf16"}),
                   .plain_layers = random() % 3 == 0,
                   .accumulate_by = pick(std::vector{"batch", "layer"})};
  point.request.global_batch = point.request.micro_batch * ranks * pick(std::vector{1, 2, 3});
  point.purpose =
      pick(std::vector{Purpose::kAdamW, Purpose::kAdamW, Purpose::kSgd, Purpose::kInference});
  return point;
}

// From the model's construction to the end of the second step, the first with optimizer state.
void run(const Point& point) {
  const auto& request = point.request;
  Engine engine(world(), options_for(request));
  const auto batch = [&] {
    return torch::randint(point.config.vocab_size,
                          {request.micro_batch, request.seq_len.value_or(0)});
  };
  const auto layers = request.plain_layers ? models::Layers::kPlain : models::Layers::kFused;
  if (point.purpose == Purpose::kInference) {
    const torch::NoGradGuard no_grad;
    torch::manual_seed(0);
    models::Decoder model(point.config, engine, layers);
    for (auto& parameter : model->parameters()) parameter.set_requires_grad(false);
    engine.attach(*model);
    const auto targets = batch();
    model->losses(model->hidden({batch()})[0], targets);
    return;
  }
  auto model = models::build_decoder(engine, point.config,
                                     {.recompute = request.recompute, .layers = layers});
  AdamW adamw(engine.parameters());
  SGD sgd(engine.parameters(), {.momentum = 0.9});
  for (int step = 0; step < 2; ++step) {
    const auto count = request.global_batch.value_or(0) / (request.micro_batch * request.ranks);
    std::vector<models::MicroBatch> together;
    for (std::int64_t done = 1; done <= count; ++done) {
      together.push_back({batch(), batch(), torch::ones({request.micro_batch})});
      if (request.accumulate_by == "batch" || done == count)
        models::accumulate(engine, model, std::exchange(together, {}));
    }
    point.purpose == Purpose::kSgd ? engine.step(sgd) : engine.step(adamw);
  }
}

std::string describe(const Point& point) {
  const auto& request = point.request;
  return concat("vocabulary ", point.config.vocab_size, ", ", request.micro_batch, " x ",
                request.seq_len.value_or(0), ", ", request.dtype, ", recompute ", request.recompute,
                ", buffers ", request.weight_buffers, ", shard size ", request.shard_size,
                ", reduce ", request.reduce_dtype, ", global batch ",
                request.global_batch.value_or(0), " by ", request.accumulate_by,
                request.plain_layers ? ", plain" : "", ", purpose ",
                static_cast<int>(point.purpose));
}

TEST_F(PlannedMemory, IsWithinFivePercentOfTheAllocatorsPeak) {
  const Folder folder;
  std::mt19937 random(world().size());
  double lowest = 0;
  double highest = 0;
  for (int number = 0; number < case_count(10); ++number) {
    Point point = draw(random);
    point.request.model = folder.write("model.json", models::config_text(point.config));
    const double predicted = detail::cost::make_plan(point.request).memory(point.purpose).tensors();
    const double measured = peak_of([&] { run(point); });
    const double error = (predicted / measured) - 1;
    EXPECT_NEAR(error, 0, kTolerance) << describe(point) << ": " << measured << " bytes";
    lowest = std::min(lowest, error);
    highest = std::max(highest, error);
  }
  std::cout << concat("rank ", world().rank(), ": errors from ", 100 * lowest, "% to ",
                      100 * highest, "%\n");
}

}  // namespace
}  // namespace tandem::test
