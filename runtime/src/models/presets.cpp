#include "models/presets.h"

#include <cstdint>
#include <optional>

namespace tandem::models {
namespace {

DecoderConfig as_qwen3_moe(DecoderConfig config, std::int64_t experts, std::int64_t per_token,
                           std::int64_t inner) {
  config.qk_norm = QkNorm::kHead;
  config.num_experts = experts;
  config.num_experts_per_tok = per_token;
  config.moe_intermediate_size = inner;
  config.norm_topk_prob = true;
  config.router_aux_loss_coef = 0.001;
  return config;
}

DecoderConfig as_mixtral(DecoderConfig config) {
  config.num_experts = 8;
  config.num_experts_per_tok = 2;
  config.moe_intermediate_size = config.intermediate_size;
  config.norm_topk_prob = true;
  config.router_aux_loss_coef = 0.02;
  return config;
}

}  // namespace

std::vector<std::pair<std::string, DecoderConfig>> presets() {
  // vocabulary, width, feed-forward, layers, heads, key-value heads, head size, eps, theta
  return {
      {"tiny", {256, 128, 352, 4, 4, 2, 32}},
      {"30m", {4096, 512, 1408, 8, 8, 8, 64}},
      {"135m", {49152, 576, 1536, 30, 9, 3, 64, 1e-5, 1e5, std::nullopt, true}},
      {"llama3-1b", {128256, 2048, 8192, 16, 32, 8, 64, 1e-5, 5e5, RopeScaling{32}, true}},
      {"llama3-8b", {128256, 4096, 14336, 32, 32, 8, 128, 1e-5, 5e5}},
      {"llama3-70b", {128256, 8192, 28672, 80, 64, 8, 128, 1e-5, 5e5}},
      {"tiny-moe", as_qwen3_moe({256, 128, 352, 4, 4, 2, 32}, 12, 2, 96)},
      {"qwen3-30b-a3b", as_qwen3_moe({151936, 2048, 6144, 48, 32, 4, 128, 1e-6, 1e6}, 128, 8, 768)},
      {"mixtral-8x7b", as_mixtral({32000, 4096, 14336, 32, 32, 8, 128, 1e-5, 1e6})}};
}

}  // namespace tandem::models
