#include "train/evaluation.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <utility>
#include <vector>

#include "engine/random_state.h"
#include "hash.h"
#include "tandem/collectives.h"

namespace tandem::detail {
namespace {

// Each rank has statistics of its own, and a sample's result must not depend on who gets it. Frozen
// ones are the same already, and a mean could round them.
void average_batch_statistics(World& world, const torch::nn::Module& module) {
  if (!module.is_training()) return;
  for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
    if (buffer.key().ends_with("running_mean") || buffer.key().ends_with("running_var"))
      all_reduce(world, buffer.value(), ReduceOp::kMean);
  }
}

}  // namespace

void run_evaluation(World& world, torch::nn::Module& model, std::int64_t seed,
                    const std::function<void()>& function) {
  const at::NoGradGuard no_grad;
  // Parents come first, since setting one's mode also sets that of its children.
  std::vector<std::pair<torch::nn::Module*, bool>> modes = {{&model, model.is_training()}};
  for (const auto& inner : model.modules(/*include_self=*/false))
    modes.emplace_back(inner.get(), inner->is_training());
  for (const auto& [module, is_training] : modes) average_batch_statistics(world, *module);
  const RandomState random(device(world));
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [module, was_training] : modes) module->train(was_training);
    random.restore();
  });

  model.eval();
  RandomState::seed(device(world), combine(seed, world.rank()));
  function();
}

}  // namespace tandem::detail
