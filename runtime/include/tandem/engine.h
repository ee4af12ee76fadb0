#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "tandem/sharded.h"
#include "tandem/step_stats.h"
#include "tandem/world.h"

namespace tandem {
namespace detail {
class EngineState;
}

/// A `weight_buffers` of one for each unit. Weights are then gathered once in a step, as in ZeRO-2.
constexpr int kAllUnits = std::numeric_limits<int>::max();

/// What lives in pinned host memory, and not on the device.
enum class Offload : std::uint8_t {
  kNone,
  /// The master weights, and the optimizers' state.
  kOptimizer,
};

struct EngineOptions {
  /// The dtype of the weights in forward and backward: fp32, bf16 or fp16.
  at::ScalarType compute_dtype = at::kFloat;
  /// Gradients are clipped to this global norm; 0 for no clipping.
  double max_grad_norm = 0;
  /// `step` throws once more steps than this have been skipped in a row.
  int max_skipped_steps = 32;
  /// With fp16, the first loss scale. It halves on an overflow,
  double initial_loss_scale = 1024;
  /// and doubles after this many steps without one.
  int loss_scale_interval = 1000;
  /// How many units' gathered weights are held at once; 2 or more. With more, gathers start
  /// earlier, and more units stay gathered from forward to backward.
  int weight_buffers = 2;
  /// Shards within groups of this many consecutive ranks, and sums gradients across the groups once
  /// in a step. It divides the ranks; 0 makes all one group.
  int shard_size = 0;
  /// The dtype in which gradients are sent within a group: fp32 or bf16. Sums are fp32 either way.
  at::ScalarType reduce_dtype = at::kFloat;
  /// Overlaps communication with compute. Turn it off only to measure what that is worth.
  bool overlap = true;
  /// The most bytes of tensors on a rank's device; 0 for no limit. The first step recomputes all
  /// units and measures them. Later ones recompute as few as the limit allows.
  std::int64_t memory_budget = 0;
  /// On GPUs, has NCCL allocate and register the buffers, and runs every gather and reduction in
  /// place in them. It has not been measured.
  bool register_buffers = false;
  /// On CPUs, the ranks of a group on one host read each other's buffers through shared memory, if
  /// the system allows it. A rank's resident memory then also counts what it reads, which is at
  /// most about the size of its own buffers.
  bool share_buffers = true;
  /// Two runs on the same ranks and hardware, and a resumed one, give the same bits. It turns on
  /// libtorch's deterministic algorithms for the whole process, while the engine lives.
  bool deterministic = false;
  /// What is offloaded passes through the device in `step`, which then waits for it. The results
  /// are the same. It takes optimizers that derive from `tandem::Optimizer`.
  Offload offload = Offload::kNone;
  /// The most elements that pass through the device at once; a multiple of 64.
  std::int64_t offload_chunk = std::int64_t{1} << 24;
  /// Of the master weights, the gradient shards and the optimizers' state: fp32, or bf16 with
  /// stochastic rounding, which takes optimizers that derive from `tandem::Optimizer`.
  at::ScalarType state_dtype = at::kFloat;
  /// The random bits of that rounding follow from this, the step and an element's place.
  std::int64_t rounding_seed = 0;
  /// Units' matrices that allow it (see tandem/fp8.h) are gathered and multiplied in FP8. It needs
  /// a `compute_dtype` of bf16.
  bool fp8 = false;
  /// A layer stays in bf16 if the harmonic mean of its input and output widths is below this, since
  /// its casts would cost more than its products gain.
  std::int64_t fp8_min_width = 1536;
  /// Shares the experts (see tandem/expert_weights.h) out among this many consecutive ranks, and
  /// shards each over the ranks that hold the same ones. It divides the size of a shard group and
  /// the number of experts.
  int expert_size = 1;
};

struct UnitOptions {
  /// Keep only the unit's inputs, and run it again in backward.
  bool recompute = false;
};

/// This rank's part of one parameter.
struct NamedParameter {
  /// As in the model's `named_parameters()`. A tied parameter has the first of its names.
  std::string name;
  /// Of the whole parameter, with all of its experts.
  std::vector<std::int64_t> shape;
  /// `slice` holds elements [begin, end) of the flattened parameter, in the `state_dtype`. It may
  /// be empty. It is on the host if it is offloaded.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  at::Tensor slice;
};

/// A parameter that `tandem::freeze` has frozen. `Engine::edit` shows its values.
struct FrozenParameter {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// The bytes that an engine holds on this rank.
struct EngineMemory {
  /// The master weights of the parameters that are not frozen for good, unless they are offloaded.
  std::int64_t shards = 0;
  std::int64_t gradients = 0;
  /// The weight buffers and the two gradient buffers, which `largest_unit` sizes.
  std::int64_t buffers = 0;
  std::int64_t root_buffers = 0;
  std::string largest_unit;
  /// The units that are recomputed, by their own options or for the memory budget.
  std::vector<std::string> recomputed;
  /// The shards of the parameters that `tandem::freeze` has frozen.
  std::int64_t frozen = 0;
  /// With offloading or FP8: this rank's part of the weights, in the dtypes that are gathered.
  std::int64_t compute_shards = 0;
  /// The buffers through which offloaded state passes. They exist from the first step on.
  std::int64_t offload_buffers = 0;
  /// The master weights that are in host memory.
  std::int64_t offloaded_shards = 0;
};

/// How many of the matrices that allow FP8 run in it, and why the others stay in bf16.
struct Fp8Layers {
  std::int64_t in_fp8 = 0;
  /// By `fp8_min_width`.
  std::int64_t too_small = 0;
  /// A width is no multiple of 16.
  std::int64_t misshapen = 0;
};

/// Trains one model whose weights, gradients and optimizer state are sharded over a world's ranks.
///
/// All calls come from the thread that constructed it. The world must outlive it.
class Engine {
 public:
  /// Gives every rank the random state of rank 0, so that all build the same model, and sets
  /// libtorch's thread count to the world's. All ranks call it.
  explicit Engine(World& world, const EngineOptions& options = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Makes an initialised module a unit, and frees all but this rank's shard of it. The module is
  /// consumed: register and call the result. All ranks call it, before `attach`.
  template <typename M>
    requires requires { typename M::ContainedType; }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it is consumed
  Sharded<M> shard(M module, const UnitOptions& options = {}) {
    return make_unit<M>(module.ptr(), options);
  }
  template <std::derived_from<torch::nn::Module> Impl>
  Sharded<Impl> shard(std::shared_ptr<Impl> module, const UnitOptions& options = {}) {
    return make_unit<Impl>(std::move(module), options);
  }

  /// Shards what is in no unit, moves the model to the device, allocates the buffers, checks that
  /// the ranks agree, and gives each rank its own random stream. All ranks call it, once.
  void attach(torch::nn::Module& model);

  /// Adds the gradient of `loss`. A step's gradient is that of (sum of losses) / (sum of weights)
  /// over all ranks and calls. All ranks call it equally often, after calling the same units.
  void backward(const at::Tensor& loss, double weight = 1);
  /// The same, with a one-element tensor as the weight, which avoids a wait for the device.
  void backward(const at::Tensor& loss, const at::Tensor& weight);

  /// Completes and normalises the gradients, so that the slices' `grad()` can be read. Optional,
  /// since `step` does it; no `backward` may come between the two. All ranks call it.
  void finish_gradients();

  /// Clips, updates unless a value is not finite, and clears the gradients. The optimizers work
  /// element by element, on slices from `parameters()`. All ranks call it.
  template <std::derived_from<torch::optim::Optimizer>... More>
  StepStats step(torch::optim::Optimizer& optimizer, More&... more) {
    return step({&optimizer, &more...});
  }
  StepStats step(const std::vector<torch::optim::Optimizer*>& optimizers);

  /// Runs `function` while the parameters of `module` are whole, fp32 and writable, then keeps what
  /// it wrote. That takes the memory of every unit that `module` touches, so pass one at a time.
  /// A frozen parameter is then rounded to its dtype again. All ranks call it, and write the same
  /// values.
  void edit(torch::nn::Module& module, const std::function<void()>& function);
  /// The same for each parameter of `module`, with its full name, holding one unit at a time.
  void edit(torch::nn::Module& module,
            const std::function<void(const std::string&, at::Tensor&)>& function);
  template <typename Impl, typename Function>
  void edit(const torch::nn::ModuleHolder<Impl>& module, const Function& function) {
    edit(*module.ptr(), function);
  }
  /// Runs `function` while the slices of `parameters()` may be written in place, then has forward
  /// use what it wrote. It takes no memory. If `function` throws, the engine stops. All ranks call
  /// it.
  void edit_slices(const std::function<void()>& function);

  // These are local.
  /// Whether `attach` has been called.
  bool is_attached() const;
  /// This rank's flat slices, one per floating-point parameter, for the optimizer and to read.
  /// A parameter that `tandem::freeze` has frozen has none.
  std::vector<at::Tensor> parameters() const;
  /// The same slices, in the same order, with each parameter's name and shape.
  std::vector<NamedParameter> named_parameters() const;
  /// The parameters that have no slice, in the model's order.
  std::vector<FrozenParameter> frozen_parameters() const;
  const EngineOptions& options() const;
  at::ScalarType compute_dtype() const;
  at::Device device() const;
  EngineMemory memory() const;
  /// All 0 without the option `fp8`.
  Fp8Layers fp8_layers() const;
  /// Which kernels the fast layers and the optimizers use, and why, as a line for a log.
  std::string kernels() const;

  /// For Tandem's own use.
  detail::EngineState& state() const { return *state_; }

 private:
  template <typename M, typename Impl>
  Sharded<M> make_unit(std::shared_ptr<Impl> module, const UnitOptions& options) {
    check_shardable(module.get(), typeid(Impl));
    auto sharded = std::make_shared<detail::CallableImpl<Impl>>(std::move(*module));
    sharded->tandem_unit = add_unit(*sharded, std::move(module), options);
    return Sharded<M>(std::move(sharded));
  }
  void check_shardable(const torch::nn::Module* module, const std::type_info& type) const;
  detail::UnitHandle add_unit(torch::nn::Module& module,
                              std::shared_ptr<torch::nn::Module> moved_from,
                              const UnitOptions& options);

  std::unique_ptr<detail::EngineState> state_;
};

}  // namespace tandem
