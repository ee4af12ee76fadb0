#include "tandem/verify.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "engine/engine_state.h"
#include "engine/module_tree.h"
#include "engine/random_state.h"
#include "tandem/collectives.h"

namespace tandem::detail {
namespace {

using Named = torch::OrderedDict<std::string, at::Tensor>;

Named copy_values(Engine& engine, torch::nn::Module& model) {
  Named values;
  engine.edit(model, [&](const std::string& name, at::Tensor& whole) {
    values.insert(name, whole.clone());
  });
  for (const auto& [name, tensor] : engine.state().model().unsharded())
    values.insert(name, tensor.detach().clone());
  return values;
}

// The model's mean gradient over the ranks, by name, as plain libtorch computes it.
Named plain_gradients(World& world, const Subject& subject, const Named& values,
                      const EngineOptions& options) {
  walk_tensors(*subject.model, [&](const Member& member) {
    if (const auto* value = values.find(member.name)) member.tensor.set_data(*value);
  });
  for (const auto& parameter : free_parameters(*subject.model, options.compute_dtype)) {
    parameter.tensor.set_data(parameter.tensor.detach().to(device(world), parameter.dtype));
  }
  move_unsharded(*subject.model, device(world));
  const double scale = options.compute_dtype == at::kHalf ? options.initial_loss_scale : 1;
  (subject.loss() * scale).backward();

  Named gradients;
  for (const auto& item : subject.model->named_parameters()) {
    auto sum = at::zeros(item->sizes(), at::dtype(at::kFloat).device(device(world)));
    if (item->grad().defined()) sum += item->grad().to_dense();
    all_reduce(world, sum, ReduceOp::kMean);
    gradients.insert(item.key(), sum.flatten() / scale);
  }
  return gradients;
}

}  // namespace

VerifyReport verify(World& world, const std::function<Subject(Engine&)>& build,
                    const VerifyOptions& options) {
  const RandomState at_entry(device(world));
  const auto restore = c10::make_scope_exit([&] { at_entry.restore(); });

  Engine engine(world, options.engine);
  const auto sharded = build(engine);
  if (!engine.state().is_attached()) engine.attach(*sharded.model);
  const auto values = copy_values(engine, *sharded.model);
  const RandomState at_forward(device(world));
  engine.backward(sharded.loss());
  engine.finish_gradients();

  at_entry.restore();
  Engine bystander(world, options.engine);
  bystander.state().disable_sharding();
  const auto plain = build(bystander);
  at_forward.restore();
  const auto expected = plain_gradients(world, plain, values, options.engine);

  // For each parameter, the squared norms of the difference and of the expected gradient.
  const auto parameters = engine.named_parameters();
  const auto count = static_cast<std::int64_t>(parameters.size());
  const auto squares = at::zeros({count, 2}, at::kDouble);
  for (std::int64_t i = 0; i < count; ++i) {
    const auto& [name, shape, begin, end, slice] = parameters[i];
    const auto want = expected[name].slice(0, begin, end).to(at::kDouble);
    squares[i][0] = (slice.grad().defined() ? slice.grad() - want : want).square().sum().cpu();
    squares[i][1] = want.square().sum().cpu();
  }
  all_reduce(world, squares);

  // A gradient that is zero but for rounding, like that of a bias before a norm, has no scale.
  const double floor = 1e-4 * squares.select(1, 1).sum().sqrt().item<double>();
  const double tolerance =
      options.tolerance.value_or(options.engine.compute_dtype == at::kFloat ? 1e-4 : 3e-2);
  VerifyReport report;
  for (std::int64_t i = 0; i < count && report.ok; ++i) {
    const auto norms = squares[i].sqrt();
    const auto difference = norms[0].item<double>();
    const double error =
        difference == 0 ? 0 : difference / std::max(norms[1].item<double>(), floor);
    if (i > 0 && error <= report.error) continue;
    report = {.ok = error <= tolerance, .parameter = parameters[i].name, .error = error};
  }
  report.message =
      report.ok
          ? concat("all ", count, " gradients match; the largest error is ", report.error)
          : concat("the gradient of '", report.parameter, "' differs from the unsharded one by ",
                   report.error, " of its norm; the tolerance is ", tolerance);
  return report;
}

}  // namespace tandem::detail
