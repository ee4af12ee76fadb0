#include "tandem/models/decoder_config.h"

#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "io/divisors.h"
#include "models/decoder_forward.h"
#include "models/rope.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

void check_rotary(const DecoderConfig& config) {
  if (config.head_dim < 1 || config.head_dim % 2 != 0) {
    throw Error("head_dim is ", config.head_dim, "; rotary positions need an even size");
  }
  const double share = config.partial_rotary_factor;
  const bool is_share = share > 0 && share <= 1;
  if (!is_share || rotary_size(config) < 2 || rotary_size(config) % 2 != 0) {
    throw Error("partial_rotary_factor is ", share, "; it must pick an even number of a head's ",
                config.head_dim, " elements");
  }
  check_rope({config.rope_theta, config.rope_scaling}, rotary_size(config));
  if (config.sliding_rope) check_rope(*config.sliding_rope, rotary_size(config));
}

void check_experts(const DecoderConfig& config) {
  if (config.num_experts < 0)
    throw Error("num_experts is ", config.num_experts, "; use 1 or more, or 0 for a dense model");
  if (sparse_layer_count(config) == 0) return;
  if (config.num_experts_per_tok < 1 || config.num_experts_per_tok > config.num_experts) {
    throw Error("num_experts_per_tok is ", config.num_experts_per_tok, "; use 1 to the ",
                config.num_experts, " experts");
  }
  if (config.moe_intermediate_size < 1)
    throw Error("moe_intermediate_size is ", config.moe_intermediate_size, "; use 1 or more");
  if (!(config.router_aux_loss_coef >= 0) || std::isinf(config.router_aux_loss_coef))
    throw Error("router_aux_loss_coef is ", config.router_aux_loss_coef, "; use 0 or more");
  if (config.mlp_bias) throw Error("mlp_bias is set, but experts have no biases; unset it");
  if (config.norm_placement == NormPlacement::kAfter)
    throw Error("norm_placement is kAfter, but experts read a norm's result; use another");
}

// `size` must divide both a count of the model's and one of ranks.
void check_divides(const char* flag, std::int64_t size, std::int64_t count, const char* counted,
                   std::int64_t ranks, bool of_shard_group) {
  const auto most = std::gcd(count, ranks);
  if (size >= 1 && most % size == 0) return;
  const auto other_ranks =
      size >= 1 && count % size == 0
          ? detail::concat(", or ", of_shard_group ? "shard groups of " : "run on ",
                           "a multiple of ", size, " ranks")
          : "";
  throw Error(flag, " is ", size, ", but it must divide the model's ", count, " ", counted,
              " and the ", ranks, ranks == 1 ? " rank" : " ranks",
              of_shard_group ? " of a shard group" : "", "; use ", detail::divisors_text(most),
              other_ranks);
}

}  // namespace

void check_config(const DecoderConfig& config) {
  for (const auto& [name, size] : {std::pair{"vocab_size", config.vocab_size},
                                   {"hidden_size", config.hidden_size},
                                   {"intermediate_size", config.intermediate_size},
                                   {"num_hidden_layers", config.num_hidden_layers},
                                   {"num_attention_heads", config.num_attention_heads},
                                   {"num_key_value_heads", config.num_key_value_heads},
                                   {"sliding_window", config.sliding_window.value_or(1)}}) {
    if (size < 1) throw Error(name, " is ", size, "; use 1 or more");
  }
  for (const auto& [name, value] :
       {std::pair{"rms_norm_eps", config.rms_norm_eps},
        {"initializer_range", config.initializer_range},
        {"embedding_multiplier", config.embedding_multiplier},
        {"attention_multiplier", config.attention_multiplier.value_or(1)},
        {"residual_multiplier", config.residual_multiplier},
        {"logits_scaling", config.logits_scaling},
        {"final_logit_softcapping", config.final_logit_softcapping.value_or(1)}}) {
    if (!(value > 0)) throw Error(name, " is ", value, "; use a positive number");
  }
  for (const auto& [name, count] : {std::pair{"sliding_layers", std::ssize(config.sliding_layers)},
                                    {"rope_layers", std::ssize(config.rope_layers)},
                                    {"sparse_layers", std::ssize(config.sparse_layers)}}) {
    if (count != 0 && count != config.num_hidden_layers) {
      throw Error(name, " has ", count, " entries; use one for each of the ",
                  config.num_hidden_layers, " layers, or none");
    }
  }
  if (config.num_attention_heads % config.num_key_value_heads != 0) {
    throw Error("num_attention_heads ", config.num_attention_heads,
                " is not a multiple of num_key_value_heads ", config.num_key_value_heads);
  }
  check_rotary(config);
  check_experts(config);
  if (const auto pad = config.pad_token_id.value_or(0); pad < 0 || pad >= config.vocab_size)
    throw Error("pad_token_id is ", pad, "; use a token of the vocabulary, or none");
}

void check_parallel_sizes(const DecoderConfig& config, const ParallelSizes& sizes) {
  check_config(config);
  if (sizes.ranks < 1)
    throw Error("[check_parallel_sizes] ranks is ", sizes.ranks, "; use 1 or more");
  if (sparse_layer_count(config) > 0) {
    const bool has_replicas = sizes.shard_group > 0 && sizes.shard_group < sizes.ranks;
    check_divides("--expert-size", sizes.expert_size, config.num_experts, "experts",
                  has_replicas ? sizes.shard_group : sizes.ranks, has_replicas);
  } else if (sizes.expert_size != 1) {
    throw Error("--expert-size is ", sizes.expert_size,
                ", but the model has no experts; leave it out");
  }
  check_divides("--context-size", sizes.context_size, config.num_attention_heads, "query heads",
                sizes.ranks, /*of_shard_group=*/false);
}

bool is_sparse(const DecoderConfig& config, std::int64_t number) {
  return config.num_experts > 0 && (config.sparse_layers.empty() || config.sparse_layers[number]);
}

std::int64_t sparse_layer_count(const DecoderConfig& config) {
  std::int64_t count = 0;
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) count += is_sparse(config, i) ? 1 : 0;
  return count;
}

bool is_sliding(const DecoderConfig& config, std::int64_t number) {
  return config.sliding_window && (config.sliding_layers.empty() || config.sliding_layers[number]);
}

std::int64_t rotary_size(const DecoderConfig& config) {
  return static_cast<std::int64_t>(static_cast<double>(config.head_dim) *
                                   config.partial_rotary_factor);
}

std::vector<float> rotary_frequencies(const DecoderConfig& config) {
  return rope_frequencies({config.rope_theta, config.rope_scaling}, rotary_size(config));
}

}  // namespace tandem::models
