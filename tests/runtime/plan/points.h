#pragma once

#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "cost/memory.h"
#include "io/divisors.h"
#include "io/text.h"
#include "support/job.h"
#include "tandem/models.h"
#include "tandem/tool.h"

// Random decoders and jobs, on which the planner is compared with the allocator.
namespace tandem::test {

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
inline std::vector<models::DecoderConfig> shapes() {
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

inline std::vector<models::DecoderConfig> families() {
  const auto family = [](const char* type, const char* more) {
    return models::parse_config(detail::concat(R"({"model_type": ")", type, R"(", "vocab_size": 700,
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

inline std::vector<models::Tuning> tunings() {
  return {{.lora_rank = 16},
          {.lora_rank = 40, .lora_targets = {"o_proj", "*up_proj"}},
          {.lora_rank = 4, .freeze = {"layers.0", "lora_A"}},
          {.freeze = {"embed_tokens", "layers.0"}},
          {.freeze = {"mlp", "*norm"}}};
}

// The same on all ranks.
inline Point draw(std::mt19937& random, const std::vector<models::DecoderConfig>& configs) {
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

inline Point draw_with(unsigned options, std::mt19937& random,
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

// The planner takes routing to be even. Where experts are shared out, it is so only if each token
// goes to all of them.
inline Point with_experts(Point point, std::mt19937& random, bool are_shared) {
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
inline Point with_split_sequences(Point point) {
  auto& request = point.request;
  request.context_size =
      static_cast<int>(std::gcd(point.config.num_attention_heads, request.ranks));
  request.global_batch = request.global_batch.value_or(0) / request.context_size;
  if (point.purpose == Purpose::kInference) point.purpose = Purpose::kAdamW;
  return point;
}

inline Point with_muon(Point point) {
  point.purpose = Purpose::kMuon;
  point.request.optimizer = "muon";
  return point;
}

inline Point draw_for_experts(unsigned options, std::mt19937& random) {
  return draw_with(options, random, {families()[0]});
}

}  // namespace tandem::test
