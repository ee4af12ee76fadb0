#pragma once

#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/muon.h"

namespace tandem::test {

/// torch.optim.Muon's arithmetic on one whole matrix at a time, beside libtorch's AdamW.
class PlainMuon final : public torch::optim::Optimizer {
 public:
  /// The rows of each matrix in a parameter, or in each member of a stack. None leaves it to AdamW.
  using RowCounts = std::function<std::vector<std::int64_t>(const NamedParameter&)>;

  /// The `slice`s are whole parameters.
  PlainMuon(const std::vector<NamedParameter>& parameters, const RowCounts& row_counts,
            const MuonOptions& options)
      : Optimizer(std::vector<at::Tensor>(), std::make_unique<torch::optim::AdamWOptions>()),
        options_(options),
        adamw_(std::vector<at::Tensor>()) {
    for (const auto& parameter : parameters) {
      if (auto rows = row_counts(parameter); !rows.empty()) {
        weights_.push_back({parameter.slice, torch::zeros_like(parameter.slice), std::move(rows)});
        continue;
      }
      auto own = std::make_unique<torch::optim::AdamWOptions>(options.lr);
      own->betas({options.beta1, options.beta2})
          .eps(options.adamw_eps)
          .weight_decay(parameter.shape.size() >= 2 ? options.weight_decay : 0);
      adamw_.add_param_group({{parameter.slice}, std::move(own)});
    }
  }

  at::Tensor step(LossClosure /*closure*/ = nullptr) override {
    const torch::NoGradGuard no_grad;
    for (const auto& [weight, average, rows] : weights_) {
      if (!weight.grad().defined()) continue;
      average.lerp_(weight.grad(), 1 - options_.momentum);
      const auto ahead =
          options_.nesterov ? weight.grad().lerp(average, options_.momentum) : average;
      const auto directions = matrices_in(ahead, rows);
      const auto matrices = matrices_in(weight, rows);
      for (std::size_t i = 0; i < matrices.size(); ++i) {
        const double scale = 0.2 * std::sqrt(std::ranges::max(matrices[i].sizes()));
        matrices[i].mul_(1 - (options_.lr * options_.weight_decay));
        matrices[i].add_(orthogonalised(directions[i]), -options_.lr * scale);
      }
    }
    return adamw_.step();
  }

  static std::vector<at::Tensor> matrices_in(const at::Tensor& weight, at::IntArrayRef rows) {
    std::vector<at::Tensor> matrices;
    for (const auto& member : weight.view({-1, weight.size(-2), weight.size(-1)}).unbind()) {
      for (const auto& matrix : member.split_with_sizes(rows)) matrices.push_back(matrix);
    }
    return matrices;
  }

 private:
  struct Weight {
    at::Tensor values;
    at::Tensor average;
    std::vector<std::int64_t> rows;
  };

  at::Tensor orthogonalised(const at::Tensor& matrix) const {
    if (matrix.size(0) > matrix.size(1)) return orthogonalised(matrix.t()).t();
    auto x = matrix.to(at::kBFloat16);
    x.div_(x.norm().clamp_min(options_.eps));
    for (int i = 0; i < options_.ns_steps; ++i) {
      const auto gram = x.mm(x.t());
      x = at::addmm(x, at::addmm(gram, gram, gram, -4.7750, 2.0315), x, 3.4445);
    }
    return x;
  }

  MuonOptions options_;
  std::vector<Weight> weights_;
  torch::optim::AdamW adamw_;
};

}  // namespace tandem::test
