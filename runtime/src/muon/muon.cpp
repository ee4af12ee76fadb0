#include "tandem/muon.h"

#include <c10/util/accumulate.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "engine/engine_state.h"
#include "muon/as_matrices.h"
#include "muon/orthogonalizer.h"
#include "optim/adamw.h"
#include "optim/named_state.h"
#include "optim/options.h"
#include "optim/stock.h"

namespace tandem {
namespace {

OptimizerSchema muon_schema() {
  return {.algorithm = "Muon",
          .state = {"exp_avg"},
          .optional_state = {"exp_avg_sq", "max_exp_avg_sq"}};
}

std::unique_ptr<torch::optim::SGDOptions> options_of_matrices(const MuonOptions& options) {
  detail::check_option("Muon", "momentum", options.momentum, 1);
  if (options.ns_steps < 1 || options.ns_steps > 99)
    throw Error("[Muon] ns_steps is ", options.ns_steps, "; use 1 to 99, such as 5");
  if (!(options.eps > 0) || std::isinf(options.eps)) {
    throw Error("[Muon] eps is ", options.eps,
                "; use a small positive number, since a gradient of zeros is divided by it");
  }
  detail::check_option("Muon", "round_elements", static_cast<double>(options.round_elements));
  auto converted = std::make_unique<torch::optim::SGDOptions>(options.lr);
  converted->momentum(options.momentum)
      .weight_decay(options.weight_decay)
      .nesterov(options.nesterov);
  return converted;
}

std::unique_ptr<torch::optim::AdamWOptions> options_of_others(const MuonOptions& options,
                                                              double weight_decay) {
  detail::check_option("Muon", "adamw_eps", options.adamw_eps);
  return detail::adamw_options(
      {options.lr, options.beta1, options.beta2, options.adamw_eps, weight_decay}, "Muon");
}

}  // namespace

Muon::Muon(const Engine& engine, const MuonOptions& options)
    : Optimizer(muon_schema(), {}, options_of_others(options, options.weight_decay)) {
  if (!engine.is_attached())
    throw Error("[Muon] the engine has no model yet; call engine.attach first");
  auto& model = engine.state().model();
  std::vector<detail::MuonWeight> weights;
  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> decaying;
  std::vector<at::Tensor> others;
  for (const auto* parameter : model.parameters()) {
    const auto layout = detail::as_matrices(*parameter);
    if (!layout) {
      (parameter->shape.size() >= 2 ? decaying : others).push_back(parameter->slice);
      counts_.adamw_elements += c10::multiply_integers(parameter->shape);
      continue;
    }
    weights.push_back({parameter->name(), *layout, parameter->slice, parameter->slot.begin});
    matrices.push_back(parameter->slice);
    counts_.matrices += layout->stacked * std::ssize(layout->row_counts);
    counts_.matrix_elements += layout->elements();
  }
  if (weights.empty()) {
    throw Error(
        "[Muon] no unit has a matrix to train, so all would be left to AdamW. Embeddings, "
        "convolutions, frozen weights and the root's parameters do not count; make the model's "
        "blocks units with engine.shard, or use AdamW");
  }

  param_groups_.emplace_back(std::move(matrices), options_of_matrices(options));
  param_groups_.emplace_back(std::move(decaying), options_of_others(options, options.weight_decay));
  param_groups_.emplace_back(std::move(others), options_of_others(options, 0));
  auto& world = engine.state().world();
  placement().preconditioner = std::make_unique<detail::Orthogonalizer>(
      weights, world.rank(), world.size(), model.root().sharding().group.size, options);
  detail::reserve_host_state(*this);
  detail::connect_for_rounds(world);
}

bool Muon::needs_state(const std::string& name,
                       const torch::optim::OptimizerOptions& options) const {
  return dynamic_cast<const torch::optim::AdamWOptions*>(&options) != nullptr &&
         (name == "exp_avg_sq" || detail::stock_needs_state(name, options));
}

void Muon::update(const at::Tensor& divisor, const at::Tensor& skip) {
  dynamic_cast<const detail::Orthogonalizer&>(*placement().preconditioner).update(*this, skip);
  for (std::size_t i = 1; i < param_groups_.size(); ++i)
    detail::update_with_adamw(*this, param_groups_[i], divisor, skip);
}

}  // namespace tandem
