// The twins start each step from the same bits, so no error is carried on, and what is left of
// rounding is that of one step. With u = 2^-24, the default tolerance of 1e-5 is 168 u.
//
// Gradients of equal kernels differ only in the order in which calls, micro-batches and ranks are
// summed. A term passes at most 18 + 6 + 4 additions on one side and 18 + 24 on the other (the
// property test's most), so the worst case is 70 u of the terms' sizes, and the usual one
// u sqrt(70 / 3) = 5 u. Fused layers, and libraries that choose a kernel by alignment, also reorder
// the sums inside products: under 2,000 terms on the way to a gradient, or u sqrt(2 * 2000 / 3) =
// 37 u. In half precision both sides round the same values in the same places, which adds nothing.
//
// An update from equal gradients rounds a weight a few times. Where the gradients were not read,
// their difference comes on top, times at most lr / eps, which the tests keep at about 1.
#include "support/twins.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <cmath>
#include <utility>

#include "device/strict_fp32.h"
#include "tandem/optim.h"
#include "world_state.h"

namespace tandem::test {
namespace {

// A large eps keeps Adam from blowing rounding errors up where a gradient is nearly zero.
Optimizer make_adamw(const std::vector<NamedParameter>& parameters, bool sharded) {
  if (sharded)
    return std::make_shared<AdamW>(slices_of(parameters),
                                   AdamWOptions{.lr = 0.01, .eps = 0.01, .weight_decay = 0.1});
  return std::make_shared<torch::optim::AdamW>(
      slices_of(parameters), torch::optim::AdamWOptions(0.01).eps(0.01).weight_decay(0.1));
}

}  // namespace

Tensors join_slices(const Engine& engine, bool gradients) {
  const torch::NoGradGuard no_grad;
  const int shard_size = engine.options().shard_size;
  const auto parameters = engine.named_parameters();
  std::vector<std::int64_t> sizes;
  sizes.reserve(parameters.size());
  for (const auto& each : parameters) sizes.push_back(c10::multiply_integers(each.shape));
  const auto flat = torch::zeros({c10::sum_integers(sizes)});
  auto wholes = flat.split_with_sizes(sizes);
  const bool in_first_group = shard_size == 0 || world().rank() < shard_size;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, shape, begin, end, slice] = parameters[i];
    const auto& part = gradients ? slice.grad() : slice;
    if (in_first_group && part.defined()) wholes[i].slice(0, begin, end).copy_(part);
    wholes[i] = wholes[i].view(shape);
  }
  world().state()->host().merge_flags("joining the twin's slices",
                                      {static_cast<std::uint8_t*>(flat.data_ptr()), flat.nbytes()});
  return wholes;
}

void five_layers(Net& net) { net.fill(5); }

void straight_through(const Pass& pass) {
  pass.backward(score(pass.net.through(pass.net.input())));
}

void with_head(Net& net) {
  net.add("head", {kWidth, kWidth});
  net.fill(5);
}

void through_head(const Pass& pass) {
  pass.backward(score(pass.net.through(pass.net.input()).mm(pass.net["head"])));
}

Tensors slices_of(const std::vector<NamedParameter>& parameters) {
  Tensors slices;
  for (const auto& parameter : parameters) slices.push_back(parameter.slice);
  return slices;
}

Twins::Twins(const Build& build, TwinOptions options)
    : engine(world(), options.engine), options_(std::move(options)) {
  for (Engine* each : {&engine, static_cast<Engine*>(nullptr)}) {
    torch::manual_seed(1);
    auto& net = each != nullptr ? sharded : plain;
    net = std::make_shared<Net>(each, options_.recompute, engine.compute_dtype());
    build(*net);
  }
  engine.attach(*sharded);
  watch = std::make_unique<Watch>(engine);

  auto whole = engine.named_parameters();
  for (auto& parameter : whole) {
    const auto tensor = (*plain)[parameter.name];
    parameter.slice = masters[parameter.name] =
        tensor.detach().to(engine.device(), torch::kFloat, false, true);
    tensor.set_data(parameter.slice.to((*sharded)[parameter.name].scalar_type(), false, true));
  }
  for (const auto& [name, shape] : engine.frozen_parameters()) {
    const auto tensor = (*plain)[name];
    tensor.set_data(tensor.to(engine.device(), (*sharded)[name].scalar_type()));
  }
  buffers_by_rank_.resize(world().size());
  for (const auto& buffer : plain->buffers()) {
    buffer.set_data(buffer.to(engine.device()));
    for (auto& buffers : buffers_by_rank_) buffers.push_back(buffer.clone());
  }
  if (!options_.optimizer) options_.optimizer = make_adamw;
  optimizer = options_.optimizer(engine.named_parameters(), true);
  plain_optimizer = options_.optimizer(whole, false);
}

void Twins::as_rank(int rank, const std::function<void()>& action) {
  const auto buffers = plain->buffers();
  for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i].set_data(buffers_by_rank_[rank][i]);
  action();
}

void Twins::accumulate(const Run& run) {
  const detail::StrictFp32 no_tf32;
  const auto run_as = [&](Net& net, int rank, auto deliver) {
    torch::manual_seed(1000 * (100 * step_ + micro_) + rank);
    run({net, rank, step_, micro_, deliver});
  };
  run_as(*sharded, world().rank(), [&](const Tensor& loss, double weight) {
    if (micro_ % 2 == 0) return engine.backward(loss, weight);
    engine.backward(loss, torch::full({1}, weight, engine.device()));
  });
  const auto plain_backward = [&](const Tensor& loss, double weight) {
    loss.backward();
    loss_ += loss.item<double>();
    weight_ += weight;
    for (auto& [name, master] : masters) {
      const auto gradient = std::exchange((*plain)[name].mutable_grad(), {});
      if (!gradient.defined()) continue;
      if (!master.grad().defined()) master.mutable_grad() = torch::zeros_like(master);
      master.grad().add_(gradient.to_dense());
    }
  };
  for (int rank = 0; rank < world().size(); ++rank)
    as_rank(rank, [&] { run_as(*plain, rank, plain_backward); });
  ++micro_;
}

StepStats Twins::step(bool compare_gradients) {
  SCOPED_TRACE("step " + std::to_string(step_));
  const torch::NoGradGuard no_grad;
  Tensors with_gradients;
  for (const auto& [name, master] : masters) {
    if (!master.grad().defined()) continue;
    master.grad().div_(weight_);
    with_gradients.push_back(master);
  }
  const double limit = options_.engine.max_grad_norm;
  const double norm = torch::nn::utils::clip_grad_norm_(with_gradients, 1e30);
  const bool skip = weight_ == 0 || !std::isfinite(norm + loss_);
  if (compare_gradients) engine.finish_gradients();
  // Compares, and then gives the reference the engine's values.
  const auto compare_and_adopt = [&](bool gradients) {
    expect_slices(gradients);
    const auto wholes = join_slices(engine, gradients);
    auto whole = wholes.begin();
    for (const auto& parameter : engine.named_parameters()) {
      const auto& master = masters.at(parameter.name);
      if (const auto& own = gradients ? master.grad() : master; own.defined()) own.copy_(*whole);
      ++whole;
    }
  };
  if (compare_gradients && !skip) compare_and_adopt(true);

  auto stats = engine.step(*optimizer);
  EXPECT_EQ(stats.skipped(), skip);
  if (!skip) {
    EXPECT_NEAR(stats.loss(), loss_ / weight_, options_.tolerance * std::abs(loss_ / weight_));
    EXPECT_NEAR(stats.grad_norm(), norm, options_.tolerance * norm);
    EXPECT_DOUBLE_EQ(stats.weight(), weight_);
    if (limit > 0) torch::nn::utils::clip_grad_norm_(with_gradients, limit);
    plain_optimizer->step();
  }
  compare_and_adopt(false);
  for (auto& [name, master] : masters) {
    master.mutable_grad().reset();
    (*plain)[name].copy_(master);
  }
  ++step_;
  micro_ = 0;
  loss_ = weight_ = 0;
  return stats;
}

void Twins::expect_slices(bool gradients) const {
  for (const auto& [name, shape, begin, end, part] : engine.named_parameters()) {
    const auto& actual = gradients ? part.grad() : part;
    const auto& expected = gradients ? masters.at(name).grad() : masters.at(name);
    EXPECT_EQ(actual.defined(), expected.defined()) << "whether " << name << " has a gradient";
    if (!actual.defined() || !expected.defined()) continue;
    const auto joined = expected.flatten().clone();
    joined.slice(0, begin, end).copy_(actual);
    double tolerance = options_.tolerance;
    // The plain model still has the weights from before the update.
    if (!gradients && options_.update_tolerance > 0)
      tolerance += options_.update_tolerance * relative_error((*plain)[name], expected);
    EXPECT_LE(relative_error(joined, expected.flatten()), tolerance)
        << (gradients ? "the gradient of " : "the weights of ") << name;
  }
}

void Twins::train(const Run& run, int steps) {
  for (int i = 0; i < steps; ++i) {
    accumulate(run);
    accumulate(run);
    step(i % 2 == 0);
  }
}

void Twins::both(const std::function<void(Net&)>& action) {
  action(*sharded);
  action(*plain);
}

void Twins::expect_same(const std::function<Tensor(Net&)>& function) {
  const torch::NoGradGuard no_grad;
  const detail::StrictFp32 no_tf32;
  torch::manual_seed(7);
  const auto actual = function(*sharded);
  torch::manual_seed(7);
  as_rank(world().rank(),
          [&] { EXPECT_LE(relative_error(actual, function(*plain)), options_.tolerance); });
}

Tensor Twins::slice(const std::string& name) const {
  const auto parameters = engine.named_parameters();
  const auto found = std::ranges::find(parameters, name, &NamedParameter::name);
  if (found == parameters.end()) throw Error("there is no parameter ", name);
  return found->slice.detach();
}

}  // namespace tandem::test
