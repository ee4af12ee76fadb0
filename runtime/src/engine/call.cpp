#include "tandem/detail/call.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <exception>

#include "engine/engine_state.h"
#include "engine/gate.h"
#include "engine/graph.h"
#include "engine/replay.h"
#include "failure.h"

namespace tandem::detail {

struct Call::State {
  std::shared_ptr<Unit> unit;
  torch::nn::Module& module;
  Tensors inputs;
  std::uint64_t first_node = 0;
  std::unique_ptr<Replay> replay;
  bool ended = false;

  void end(bool gated) {
    ended = true;
    at::autocast::clear_cache();  // it knows weights by identity, and would miss an update
    unit->engine().end_call({first_node, at::sequence_number::peek(), gated, unit.get()});
  }
};

Call::Call(const std::shared_ptr<Unit>& unit, torch::nn::Module& module, Tensors inputs)
    : state_(new State{.unit = unit, .module = module, .inputs = std::move(inputs)}) {
  // A view whose base was edited makes its node when first asked. That one is not the call's.
  for (const auto& input : state_->inputs) {
    if (input.requires_grad() && at::GradMode::is_enabled()) input.grad_fn();
  }
  unit->engine().begin_call(*unit);
  unit->binding().reset_accumulators();
  state_->first_node = at::sequence_number::peek();
}

Call::~Call() {
  try {
    if (!state_->ended) state_->end(false);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // A first cause is in flight, and the engine has kept this one.
  }
}

bool Call::recomputes() const {
  auto& unit = *state_->unit;
  return at::GradMode::is_enabled() &&
         (unit.options().recompute || unit.engine().budget().recomputes(unit, state_->inputs));
}

void Call::keep(Rerun rerun) {
  if (!rerun && !state_->unit->options().recompute) return;  // a budget does without this one
  if (!rerun) {
    throw Error("[Engine] unit '", state_->unit->name(),
                "' is recomputed, so its arguments are kept by value, but one cannot be copied, or "
                "is or holds a pointer, reference, view or generator. Pass values, or turn "
                "recompute off for this unit");
  }
  state_->replay = std::make_unique<Replay>(state_->module, state_->inputs, std::move(rerun),
                                            state_->unit->engine().device());
}

void Call::finish(const std::vector<at::Tensor*>& outputs) {
  auto& [unit, module, inputs, first_node, replay, ended] = *state_;
  // Unbinding checks that too, but may leave the answer to a step, and an evaluation has none.
  if (!at::GradMode::is_enabled() && unit->binding().takes_checksums()) {
    unit->engine().guarded([this] {
      state_->unit->check_parameters();
      state_->unit->check_bound_weights(true);
    });
  }
  for (auto* output : outputs) {
    if (unit->binding().shares_memory_with(*output)) *output = output->clone();
  }
  const bool gated = at::GradMode::is_enabled() && std::ranges::any_of(outputs, [](auto* output) {
                       return output->requires_grad();
                     });
  if (gated) {
    // A call that overwrote its input cannot run again, so it keeps its graph.
    if (replay && replay->inputs_changed()) replay.reset();
    const bool cannot_run_again = replay && has_hidden_inputs(*unit, inputs, outputs, first_node);
    if (cannot_run_again && unit->options().recompute) {
      throw Error(
          "[Engine] unit '", unit->name(),
          "' is recomputed, but uses a tensor that requires "
          "a gradient and is neither its own parameter nor visible among its arguments. Pass "
          "it as a tensor, or in a tuple, container or optional, or turn recompute off");
    }

    if (cannot_run_again) replay.reset();
    const auto install = [this, &outputs] {
      Gate::install(state_->unit, state_->inputs, outputs, state_->first_node,
                    std::move(state_->replay));
    };
    if (auto* kept = replay.get()) {
      kept->hold(unit->engine().budget().measure_call(*unit, outputs, install));
    } else {
      install();
    }
  }
  state_->end(gated);
}

void Call::fail() const {
  std::throw_with_nested(Error("[forward] in unit '", state_->unit->name(),
                               "': ", cause_of(std::current_exception())));
}

}  // namespace tandem::detail
