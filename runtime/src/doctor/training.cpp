// A short sharded run on the devices, beside the same model in plain libtorch.
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iomanip>

#include "device/strict_fp32.h"
#include "doctor/checks.h"
#include "tandem/collectives.h"
#include "tandem/engine.h"
#include "tandem/optim.h"
#include "world_state.h"

namespace tandem::detail::doctor {
namespace {

constexpr std::int64_t kWidth = 64;
constexpr std::int64_t kRowsPerRank = 8;
/// More than there are buffers, so that those are reused.
constexpr int kLayers = 4;
constexpr int kSteps = 4;
constexpr double kLearningRate = 1e-2;

// Each step starts from equal weights, and each update from equal gradients, so no error is carried
// on. n independent roundings of at most u each add up to about u sqrt(n / 3).

/// u = 2^-24. The sums between the input and a gradient have under 3,000 terms, and the last
/// one 8 more for each rank. Two runs on 1,024 ranks thus differ by 5e-6. TF32 would give 5e-4.
constexpr double kFp32GradientLimit = 3e-5;
/// u = 2^-8, and the reference does not round. Under 50 tensors lie between the input and a
/// gradient, which gives 1.6e-2.
constexpr double kBf16GradientLimit = 3e-2;
/// Relative to the update, which is about a tenth of the weights: four roundings of those are 3e-6.
/// More comes from 1 - beta2^step, which fp32 holds to 2^-24 / 1e-3, and its root to 3e-5.
constexpr double kUpdateLimit = 1e-4;

struct BlockImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(norm(x)))); }

  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(std::vector<std::int64_t>{kWidth}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};
TORCH_MODULE(Block);

class Net : public torch::nn::Module {
 public:
  /// Without an engine, nothing is sharded.
  explicit Net(Engine* engine) {
    torch::manual_seed(1);
    head_ = register_module("head", torch::nn::Linear(kWidth, kWidth));
    for (int i = 0; i < kLayers; ++i) {
      const auto add = [&](const auto& block) {
        register_module(concat("block", i), block);
        layers_.emplace_back([layer = block](const at::Tensor& x) mutable { return layer(x); });
      };
      if (engine != nullptr) {
        add(engine->shard(Block()));
      } else {
        add(Block());
      }
    }
  }

  /// Summed over the rows.
  at::Tensor loss(const at::Tensor& rows, at::ScalarType dtype) {
    auto x = rows.to(dtype);
    for (auto& layer : layers_) x = layer(x);
    return (head_(x).to(at::kFloat) - rows.flip(1)).square().mean(1).sum();
  }

 private:
  std::vector<std::function<at::Tensor(const at::Tensor&)>> layers_;
  torch::nn::Linear head_ = nullptr;
};

/// The largest relative error so far, and where it was.
struct LargestError {
  void add(const at::Tensor& difference, const at::Tensor& scale, const std::string& where) {
    const auto ratio = (difference.norm() / scale.norm()).item<double>();
    if (ratio <= error) return;
    error = std::isnan(ratio) ? HUGE_VAL : ratio;
    place = where;
  }

  double error = 0;
  std::string place = "nowhere";
};

struct Errors {
  LargestError gradient;
  LargestError update;
};

/// A whole parameter or gradient from all ranks' slices. It travels over MPI, since the devices'
/// collectives are what is in doubt.
at::Tensor gather_over_mpi(World& world, const NamedParameter& parameter, const at::Tensor& slice) {
  const auto whole = at::zeros(parameter.shape, at::kFloat);
  if (slice.defined())
    whole.view(-1).slice(0, parameter.begin, parameter.end).copy_(slice.detach());
  world.state()->host().merge_flags("doctor",
                                    {static_cast<std::uint8_t*>(whole.data_ptr()), whole.nbytes()});
  return whole.to(device(world));
}

/// The reference runs in fp32 on the batches of all ranks, without any communication.
Errors compare_with_plain(World& world, at::ScalarType dtype) {
  Engine engine(world, {.compute_dtype = dtype});
  Net plain(nullptr);
  plain.to(device(world));
  const auto batches =
      (2 * at::rand({kSteps, world.size(), kRowsPerRank, kWidth}) - 1).to(device(world));
  Net net(&engine);
  engine.attach(net);
  AdamW optimizer(engine.parameters(), {.lr = kLearningRate});
  torch::optim::AdamW plain_optimizer(plain.parameters(),
                                      torch::optim::AdamWOptions(kLearningRate));
  const auto parameters = engine.named_parameters();
  const auto gathered = net.named_parameters();
  const auto expected = plain.named_parameters();

  Errors errors;
  std::vector<at::Tensor> weights(parameters.size());
  for (int step = 0; step < kSteps; ++step) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto& name = parameters[i].name;
      if (step == 0) weights[i] = expected[name].detach().clone();
      expected[name].detach().copy_(weights[i].to(gathered[name].scalar_type()));
    }
    const auto all_rows = batches[step].flatten(0, 1);
    plain_optimizer.zero_grad();
    (plain.loss(all_rows, at::kFloat) / all_rows.size(0)).backward();
    for (const auto& rows : batches[step][world.rank()].chunk(2))
      engine.backward(net.loss(rows, dtype), static_cast<double>(rows.size(0)));
    engine.finish_gradients();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto& whole = expected[parameters[i].name];
      const auto gradient = gather_over_mpi(world, parameters[i], parameters[i].slice.grad());
      errors.gradient.add(gradient - whole.grad(), whole.grad(), parameters[i].name);
      whole.mutable_grad() = gradient;
      whole.detach().copy_(weights[i]);
    }

    engine.step(optimizer);
    plain_optimizer.step();
    std::vector<at::Tensor> differences;
    std::vector<at::Tensor> changes;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto whole = expected[parameters[i].name].detach();
      changes.push_back((whole - weights[i]).flatten());
      weights[i] = gather_over_mpi(world, parameters[i], parameters[i].slice);
      differences.push_back((weights[i] - whole).flatten());
    }
    errors.update.add(at::cat(differences), at::cat(changes), concat("step ", step + 1));
  }
  return errors;
}

/// Each rank has its own reference, from its own device.
LargestError largest_of_all_ranks(World& world, const LargestError& own) {
  const auto texts = world.state()->host().all_gather("doctor", concat(own.error, " ", own.place));
  const auto largest =
      std::ranges::max_element(texts, {}, [](auto& text) { return std::stod(text); });
  return {std::stod(*largest),
          concat(largest->substr(largest->find(' ') + 1), " on rank ", largest - texts.begin())};
}

Finding check_steps(World& world, at::ScalarType dtype) {
  const auto own = compare_with_plain(world, dtype);
  const auto gradient = largest_of_all_ranks(world, own.gradient);
  const auto update = largest_of_all_ranks(world, own.update);
  const bool is_fp32 = dtype == at::kFloat;
  const auto run = concat(kSteps, " sharded steps in ", is_fp32 ? "fp32" : "bf16");
  const auto failure = [&](const char* what, const LargestError& largest, double limit) -> Finding {
    return {Verdict::kFailure,
            concat(std::setprecision(2), run, " leave ", what, " of ", largest.place,
                   " off plain libtorch by ", largest.error, "; the limit is ", limit),
            "Do not train here. If the collectives passed, run each device alone (-n 1) to find a "
            "faulty one, and unset NVIDIA_TF32_OVERRIDE. If each is fine alone, report this output "
            "as a fault of Tandem's"};
  };
  const double limit = is_fp32 ? kFp32GradientLimit : kBf16GradientLimit;
  if (gradient.error > limit) return failure("the gradient", gradient, limit);
  if (update.error > kUpdateLimit) return failure("the update", update, kUpdateLimit);
  return {.fact = concat(std::setprecision(2), run, " match plain libtorch: gradients to ",
                         gradient.error, ", updates to ", update.error)};
}

}  // namespace

Findings check_training(World& world) {
  at::set_num_threads(world.threads());
  const StrictFp32 no_tf32;
  Findings findings = {check_steps(world, at::kFloat)};
  if (world.has_fast_bf16()) findings.push_back(check_steps(world, at::kBFloat16));
  return findings;
}

}  // namespace tandem::detail::doctor
