#pragma once

#include <torch/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/rotary.h"
#include "models/tensor_tables.h"
#include "tandem/models/decoder.h"

// One plain process that runs a sequence at a time. Its experts and its auxiliary loss share no
// code with Tandem's.
namespace tandem::test {

/// Every expert runs on every token, and those that were not chosen get a weight of 0.
struct EveryExpert : models::LibtorchOperations {
  static models::Routed<Tensor> experts(const Tensor& x,
                                        const models::SparseWeights<Tensor>& weights,
                                        const models::DecoderConfig& config) {
    const auto logits = torch::linear(x, weights.router);
    auto [top, chosen] = logits.softmax(-1).topk(config.num_experts_per_tok);
    if (config.norm_topk_prob) top = top / top.sum(-1, true);
    const auto halves = torch::einsum("bth,eih->btei", {x, weights.gate_up}).chunk(2, -1);
    const auto shares = torch::zeros_like(logits).scatter(-1, chosen, top).unsqueeze(-1);
    const auto inner = activate(halves[0], config.hidden_act) * halves[1] * shares;
    return {torch::einsum("btei,ehi->bth", {inner, weights.down}), logits};
  }
};

/// Finds a model's weights, in place of making them.
struct WeightFinder {
  at::Tensor experts(const std::string& name, auto... /*sizes*/) const {
    return all[prefix + name];
  }
  at::Tensor gain(const std::string& name, auto... /*sizes*/) const {
    return experts(name + ".weight");
  }
  at::Tensor router(const char* name, auto... /*sizes*/) const { return gain(name); }
  at::Tensor embedding(const char* name, auto... /*sizes*/) const { return gain(name); }
  nn::Affine linear(const std::string& name, std::int64_t /*in*/, std::int64_t /*out*/,
                    bool has_bias) const {
    return {gain(name), has_bias ? experts(name + ".bias") : at::Tensor()};
  }
  static nn::Affine tied(const char* /*name*/, const at::Tensor& matrix) { return {matrix}; }

  torch::OrderedDict<std::string, at::Tensor> all;
  std::string prefix;
};

struct TokenSequence {
  /// Both are [length].
  at::Tensor tokens;
  at::Tensor targets;
  float weight = 1;
};

struct ReferenceStep {
  double loss = 0;
  double aux_loss = 0;
  /// [sparse layers, experts].
  at::Tensor load;
};

/// What the head reads for `tokens` of [1, length]. Appends each router's logits to `logits`.
inline at::Tensor reference_hidden(models::Decoder& model, const at::Tensor& tokens,
                                   std::vector<at::Tensor>& logits) {
  using Table = models::PlainLayers<EveryExpert>;
  const auto& config = model->config();
  WeightFinder find{model->named_parameters()};
  const auto root = models::make_decoder_weights<nn::Affine>(config, find, [](auto...) {});
  const auto positions_for = [&](std::size_t /*i*/, const models::Rope& rope) {
    return models::RotaryTables(rope, models::rotary_size(config), tokens.device())
        .positions(tokens, {}, at::kFloat);
  };
  const auto call_block = [&](std::int64_t number, std::size_t /*i*/, const at::Tensor& x,
                              const models::Positions<at::Tensor>& positions) {
    find.prefix = detail::concat("model.layers.", number, ".");
    const auto weights = models::make_block_weights<nn::Affine>(config, number, find);
    const auto result = models::block_forward<Table>(config, number, weights, x, positions);
    if (result.router_logits.defined()) logits.push_back(result.router_logits[0]);
    return result.output;
  };
  return models::decoder_forward<Table>(
      config, root, std::vector{tokens}, positions_for,
      [](const at::Tensor& ids, const auto& embed) { return embed(ids); }, call_block)[0];
}

/// Leaves the step's gradients in `model`, which is whole and on the CPU.
inline ReferenceStep run_a_sequence_at_a_time(models::Decoder& model,
                                              const std::vector<TokenSequence>& sequences,
                                              double aux_loss_coef) {
  const auto experts = model->config().num_experts;
  auto loss = torch::zeros({});
  auto aux_loss = torch::zeros({});
  auto load = torch::zeros({});
  double count = 0;
  for (const auto& [tokens, targets, weight] : sequences) {
    if (weight == 0) continue;
    std::vector<at::Tensor> logits;
    const auto hidden = reference_hidden(model, tokens.unsqueeze(0), logits);
    const auto counted = weight * (targets >= 0).sum().item<double>();
    loss = loss + (weight * model->losses(hidden, targets.unsqueeze(0)).sum());
    count += counted;
    if (logits.empty()) continue;
    const auto probabilities = torch::stack(logits).softmax(-1);
    const auto chosen = std::get<1>(probabilities.topk(model->config().num_experts_per_tok));
    const auto choices = torch::one_hot(chosen, experts).sum(2).to(at::kFloat);
    aux_loss =
        aux_loss + ((choices.flatten(0, 1).mean(0) * probabilities.flatten(0, 1).mean(0)).sum() *
                    experts * counted);
    load = load + choices.sum(1);
  }
  ((loss + (aux_loss_coef * aux_loss)) / count).backward();
  return {loss.item<double>() / count, aux_loss.item<double>() / count, load.to(at::kDouble)};
}

}  // namespace tandem::test
