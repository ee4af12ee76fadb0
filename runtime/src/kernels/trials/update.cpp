// The trials of the update's operations.
#include <ATen/ATen.h>

#include "kernels/trials/makers.h"

namespace tandem::detail::kernels {
namespace {

UpdateOperands update_operands(Operands& make, const Problem& problem, int states) {
  UpdateOperands on{.weights = make.slices(problem),
                    .gradients = make.slices(problem),
                    .divisor = make.scalar(1.5),
                    .skip = make.scalar(problem.variant == 2 ? 1 : 0)};
  for (int i = 0; i < states; ++i) {
    on.state[i] = make.slices(problem);
    for (const auto& each : i > 0 ? on.state[i] : Tensors()) each.abs_().clamp_min_(0.125);
  }
  for (std::size_t i = 0; i < on.weights.size(); ++i) {
    on.steps.push_back(make.scalar(static_cast<double>(i)));
    on.origins.push_back({.key = i, .first = problem.width});
  }
  return on;
}

Tensors updated(const UpdateOperands& on) {
  auto all = on.weights;
  for (const auto& more : {on.state[0], on.state[1], on.state[2], on.steps})
    all.insert(all.end(), more.begin(), more.end());
  return all;
}

}  // namespace

Trial try_squared_norm(Operands& make, const Problem& problem) {
  return [gradients = make.slices(problem)](const Table& table) {
    return Tensors{table.squared_norm(gradients)};
  };
}

Trial try_adamw(Operands& make, const Problem& problem) {
  return [on = update_operands(make, problem, problem.variant == 3 ? 3 : 2)](const Table& table) {
    table.adamw(on, {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.95, .eps = 0.01, .weight_decay = 0.2});
    return updated(on);
  };
}

Trial try_sgd(Operands& make, const Problem& problem) {
  const bool is_plain = problem.variant == 1;
  return [on = update_operands(make, problem, is_plain ? 0 : 1),
          settings =
              SgdSettings{0.1, is_plain ? 0 : 0.9, 0.2, problem.variant == 3}](const Table& table) {
    table.sgd(on, settings);
    return updated(on);
  };
}

Trial try_muon_momentum(Operands& make, const Problem& problem) {
  return [on = update_operands(make, problem, 1),
          settings = SgdSettings{0, 0.9, 0, problem.variant != 1}](const Table& table) {
    table.muon_momentum(on, settings);
    auto all = updated(on);
    all.insert(all.end(), on.gradients.begin(), on.gradients.end());
    return all;
  };
}

// Variants 1 and 2 add, and 2 and 3 read bf16.
Trial try_round_to_bf16(Operands& make, const Problem& problem) {
  const auto count = problem.rows * problem.width;
  return [from = problem.variant < 2 ? make.wide({count}) : make.elements({count}, 0.1),
          to = make.elements({count}), adds = problem.variant == 1 || problem.variant == 2,
          bits = RandomBits{key_of("trial"), (std::int64_t{1} << 32) - 101, 3 * problem.variant}](
             const Table& table) {
    table.round_to_bf16(from, to, adds, bits);
    return Tensors{to};
  };
}

}  // namespace tandem::detail::kernels
