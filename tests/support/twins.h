#pragma once

#include <gmock/gmock.h>
#include <torch/optim/optimizer.h>
#include <torch/types.h>

#include <functional>
#include <map>
#include <memory>

#include "support/errors.h"
#include "support/job.h"
#include "support/net.h"
#include "support/watch.h"

namespace tandem::test {

/// One rank's micro-batch. The default generators are seeded from its place.
struct Pass {
  Net& net;
  int rank;
  int step;
  int micro;
  std::function<void(const Tensor& loss, double weight)> deliver;

  bool is_last_rank() const { return rank == world().size() - 1; }
  void backward(const Tensor& loss, double weight = 1) const { deliver(loss, weight); }
};
using Build = std::function<void(Net&)>;
using Run = std::function<void(const Pass&)>;
using Optimizer = std::shared_ptr<torch::optim::Optimizer>;
/// Makes an optimizer for the sharded or the plain twin, from slices or whole parameters.
using MakeOptimizer = std::function<Optimizer(const std::vector<NamedParameter>&, bool sharded)>;

void five_layers(Net& net);
void straight_through(const Pass& pass);
/// The same, and then through a matrix in the root.
void with_head(Net& net);
void through_head(const Pass& pass);
Tensors slices_of(const std::vector<NamedParameter>& parameters);
/// The engine's whole weights or gradients, in the order of its parameters. They travel between the
/// hosts, so that the engine's streams and collectives have no part in it.
Tensors join_slices(const Engine& engine, bool gradients = false);

struct TwinOptions {
  EngineOptions engine;
  bool recompute = false;
  /// The default is AdamW with decay, fused on the sharded side.
  MakeOptimizer optimizer;
  double tolerance = 1e-5;
  /// New weights may also differ by this fraction of their update, for an optimizer that rounds.
  double update_tolerance = 0;
};

/// A sharded model beside the reference: the same one in plain libtorch, which each process runs on
/// the batches of all ranks. In half precision the reference computes with rounded copies of its
/// fp32 weights. Differences fail the test.
class Twins {
 public:
  explicit Twins(const Build& build = five_layers, TwinOptions options = {});

  void accumulate(const Run& run = straight_through);
  /// Compares the loss, the norm and the new weights, and first the gradients if asked to.
  StepStats step(bool compare_gradients = true);
  /// Steps of two micro-batches. Every other one leaves `finish_gradients` to the step.
  void train(const Run& run = straight_through, int steps = 3);
  /// Applies `action` to both models.
  void both(const std::function<void(Net&)>& action);
  /// Compares `function` of both models, without gradients and with this rank's buffers.
  void expect_same(const std::function<Tensor(Net&)>& function);
  /// This rank's slice of a parameter.
  Tensor slice(const std::string& name) const;

  Engine engine;
  std::shared_ptr<Net> sharded;
  std::shared_ptr<Net> plain;
  std::unique_ptr<Watch> watch;
  Optimizer optimizer;
  Optimizer plain_optimizer;
  /// The reference's fp32 weights and gradients.
  std::map<std::string, Tensor> masters;

 private:
  void as_rank(int rank, const std::function<void()>& action);
  void expect_slices(bool gradients) const;

  TwinOptions options_;
  std::vector<Tensors> buffers_by_rank_;
  int step_ = 0;
  int micro_ = 0;
  double loss_ = 0;
  double weight_ = 0;
};

}  // namespace tandem::test
