#include "tandem/verify.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "device/strict_fp32.h"
#include "engine/engine_state.h"
#include "engine/graph.h"
#include "engine/module_tree.h"
#include "engine/random_state.h"
#include "tandem/collectives.h"

namespace tandem::detail {
namespace {

using TensorsByName = torch::OrderedDict<std::string, at::Tensor>;

TensorsByName copy_values(Engine& engine, torch::nn::Module& model) {
  TensorsByName values;
  engine.edit(model, [&](const std::string& name, at::Tensor& whole) {
    values.insert(name, whole.clone());
  });
  for (const auto& [name, tensor] : engine.state().model().unsharded())
    values.insert(name, tensor.detach().clone());
  return values;
}

// The model's mean gradient over the ranks, by name, as plain libtorch computes it.
TensorsByName plain_gradients(World& world, const ModelAndLoss& plain, const TensorsByName& values,
                              const EngineOptions& options) {
  walk_tensors(*plain.model, [&](const TensorVisit& member) {
    if (const auto* value = values.find(member.name)) member.tensor.set_data(*value);
  });
  for (const auto& parameter : unowned_parameters(*plain.model, options.compute_dtype)) {
    parameter.tensor.set_data(parameter.tensor.detach().to(device(world), parameter.dtype));
  }
  move_unsharded(*plain.model, device(world));
  const double scale = options.compute_dtype == at::kHalf ? options.initial_loss_scale : 1;
  // A model's own collectives must come from the world's thread.
  backward_on_this_thread(plain.loss() * scale, {});

  TensorsByName gradients;
  for (const auto& item : plain.model->named_parameters()) {
    auto sum = at::zeros(item->sizes(), at::dtype(at::kFloat).device(device(world)));
    if (item->grad().defined()) sum += item->grad().to_dense();
    all_reduce(world, sum, ReduceOp::kMean);
    gradients.insert(item.key(), sum.flatten() / scale);
  }
  return gradients;
}

// Both runs have the same weights and inputs, so right gradients differ only by the order of sums
// and the places where they are rounded. n independent roundings of at most u each add up to about
// u sqrt(n / 3), and two runs differ by sqrt(2) times that. Each limit leaves a factor of 2 to 4.
double default_tolerance(const EngineOptions& options) {
  // bf16 has u = 2^-8. Once an atomic sum has flipped one rounding, all later ones are independent
  // too: 20 of them, which are a few layers, give 1.4e-2. fp16 rounds less, but underflows.
  if (options.compute_dtype != at::kFloat) return 3e-2;
  // Each rank's gradient is rounded once, by at most 2^-8, and their sum may cancel.
  if (options.reduce_dtype != at::kFloat) return 0x1p-6;
  // Stochastic rounding errs by less than 2^-7: in the shard, in the replicas' sum and in the mean.
  if (options.state_dtype != at::kFloat) return 0x1p-6;
  // u = 2^-24, and a sum from left to right over 2^18 tokens or pixels gives 2.5e-5.
  return 1e-4;
}

// What each parameter's difference is measured by: as a rule, the norm of its gradient. But
// rounding is in proportion to the terms of a sum, and those of a bias before a norm or a softmax
// cancel to zero. They are about as large as the elements of the gradient of the matrix in its
// module, and a quarter of that size times the tolerance is two roundings in bf16. Any other
// gradient that cancels is measured against the whole model's.
std::vector<double> error_scales(const std::vector<NamedParameter>& parameters,
                                 const at::Tensor& norms) {
  const auto module_of = [&](std::size_t i) {
    return parameters[i].name.substr(0, parameters[i].name.rfind('.') + 1);
  };
  const auto root_of_size = [&](std::size_t i) {
    return std::sqrt(
        std::max(static_cast<double>(c10::multiply_integers(parameters[i].shape)), 1.));
  };
  const auto norm = norms.accessor<double, 1>();
  std::map<std::string, double> largest_rms;
  for (std::int64_t i = 0; i < norm.size(0); ++i) {
    if (parameters[i].shape.size() < 2) continue;
    auto& largest = largest_rms[module_of(i)];
    largest = std::max(largest, norm[i] / root_of_size(i));
  }
  const double least = 1e-4 * norms.norm().item<double>();
  std::vector<double> scales(parameters.size());
  for (std::int64_t i = 0; i < norm.size(0); ++i) {
    const double terms = parameters[i].shape.size() < 2 ? largest_rms[module_of(i)] : 0;
    scales[i] = std::max({norm[i], terms * root_of_size(i) / 4, least});
  }
  return scales;
}

}  // namespace

VerifyReport verify(World& world, const std::function<ModelAndLoss(Engine&)>& build,
                    const VerifyOptions& options) {
  const StrictFp32 no_tf32;
  const RandomState at_entry(device(world));
  const auto restore = c10::make_scope_exit([&] { at_entry.restore(); });

  // One flipped rounding in FP8 flips later ones, and that noise would hide a gradient that is a
  // fifth off. A model shards in the same way in bf16.
  auto engine_options = options.engine;
  if (engine_options.compute_dtype == at::kBFloat16) engine_options.fp8 = false;
  Engine engine(world, engine_options);
  const auto sharded = build(engine);
  if (!engine.is_attached()) engine.attach(*sharded.model);
  const auto values = copy_values(engine, *sharded.model);
  const RandomState at_forward(device(world));
  engine.backward(sharded.loss());
  engine.finish_gradients();

  at_entry.restore();
  Engine unsharded(world, engine_options);
  unsharded.state().disable_sharding();
  const auto plain = build(unsharded);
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

  const auto norms = squares.sqrt();
  const auto scales = error_scales(parameters, norms.select(1, 1));
  const double tolerance = options.tolerance.value_or(default_tolerance(options.engine));
  VerifyReport report;
  for (std::int64_t i = 0; i < count && report.ok; ++i) {
    const auto difference = norms[i][0].item<double>();
    const double error = difference == 0 ? 0 : difference / scales[i];
    if (i > 0 && error <= report.error) continue;
    report = {.ok = error <= tolerance, .parameter = parameters[i].name, .error = error};
  }
  report.message =
      report.ok
          ? concat("all ", count, " gradients match; the largest error is ", report.error)
          : concat("the gradient of '", report.parameter, "' differs from the unsharded one by ",
                   report.error, " of its norm; the tolerance is ", tolerance);
  if (options.engine.fp8) report.message += " (compared in bf16, with FP8 off)";
  return report;
}

}  // namespace tandem::detail
