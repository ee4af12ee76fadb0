#include "tandem/detail/call.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <exception>

#include "engine/gate.h"
#include "engine/graph.h"
#include "engine/pass_driver.h"
#include "engine/recomputation.h"
#include "failure.h"
#include "schedule/recompute_vote.h"

namespace tandem::detail {

PassDriver& UnitHandle::driver() const {
  const auto live = driver_.lock();
  if (!live)
    throw Error("[Engine] unit '", unit_->name(), "' was used after its Engine was destroyed");
  return *live;
}

struct Call::State {
  UnitHandle handle;
  Unit& unit;
  torch::nn::Module& module;
  Tensors inputs;
  std::uint64_t first_node = 0;
  std::uint64_t journal_hash = 0;  // as its forward begins
  /// Whether this rank would recompute it. It may have a `recomputation` only for other ranks'
  /// sake.
  bool wants_recomputation = false;
  std::unique_ptr<Recomputation> recomputation;
  bool ended = false;

  bool can_recompute(const std::vector<at::Tensor*>& outputs) const {
    // A call that overwrote its input cannot run again, so it keeps its graph.
    if (!recomputation || recomputation->inputs_changed()) return false;
    if (!has_hidden_inputs(unit, inputs, outputs, first_node)) return true;
    if (!unit.options().recompute) return false;
    throw Error("[Engine] unit '", unit.name(),
                "' is recomputed, but uses a tensor that requires a gradient and is neither its "
                "own parameter nor visible among its arguments. Pass it as a tensor, or in a "
                "tuple, container or optional, or turn recompute off");
  }

  /// Drops `recomputation` unless the call is to be recomputed. One that holds a collective is
  /// recomputed on all ranks or on none, so their hosts meet here.
  void decide_on_recomputation(const std::vector<at::Tensor*>& outputs) {
    auto& driver = handle.driver();
    auto& world = driver.world();
    const bool has_communicated = world.size() > 1 && world.journal_hash() != journal_hash;
    if (has_communicated) driver.set_communicated(unit);
    if (!at::GradMode::is_enabled() || (!unit.options().recompute && !driver.budget().is_set()))
      return;
    const bool is_crowded =
        !unit.options().recompute && driver.budget().recomputes_for_routing(unit);
    RecomputeVote vote(wants_recomputation || is_crowded, can_recompute(outputs));
    if (has_communicated) {
      const auto operation = "choosing whether to recompute " + unit.labels().call;
      driver.record_span("wait", "for the other ranks",
                         [&] { world.host().merge_flags(operation, {&vote.flags, 1}); });
    }
    if (!vote.recomputes()) recomputation.reset();
    if (recomputation && has_communicated) recomputation->run_whole_graph();
  }

  /// Returns whether the call will be recomputed.
  bool install_gate(const std::vector<at::Tensor*>& outputs) {
    auto* const kept = recomputation.get();
    const auto install = [&] {
      Gate::install(handle, inputs, outputs, first_node, std::move(recomputation));
    };
    if (kept == nullptr) {
      install();
      return false;
    }
    kept->hold(handle.driver().budget().measure_call(unit, outputs, install));
    return true;
  }

  void end(bool gated) {
    ended = true;
    at::autocast::clear_cache();  // it knows weights by identity, and would miss an update
    handle.driver().end_call({first_node, at::sequence_number::peek(), gated, &unit});
  }
};

Call::Call(const UnitHandle& unit, torch::nn::Module& module, Tensors inputs)
    : state_(new State{
          .handle = unit, .unit = *unit.unit(), .module = module, .inputs = std::move(inputs)}) {
  // A view whose base was edited makes its node when first asked. That must not count as the
  // call's.
  for (const auto& input : state_->inputs) {
    if (input.requires_grad() && at::GradMode::is_enabled()) input.grad_fn();
  }
  auto& driver = unit.driver();
  driver.begin_call(state_->unit);
  state_->unit.binding().reset_accumulators();
  state_->first_node = at::sequence_number::peek();
  state_->journal_hash = driver.world().journal_hash();
  driver.notify({PassEvent::Kind::kCall, &state_->unit, state_->inputs});
}

Call::~Call() {
  try {
    if (!state_->ended) state_->end(false);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // Another exception is already unwinding, and the engine has recorded this one.
  }
}

bool Call::recomputes() const {
  const auto& unit = state_->unit;
  auto& driver = state_->handle.driver();
  if (!at::GradMode::is_enabled()) return false;
  state_->wants_recomputation =
      unit.options().recompute || driver.budget().recomputes(unit, state_->inputs);
  // Another rank's inputs may be too large for the budget.
  return state_->wants_recomputation || (driver.budget().is_set() && driver.has_communicated(unit));
}

void Call::keep(Rerun rerun) {
  // If only the memory budget asked for it, the call keeps its graph instead.
  if (!rerun && !state_->unit.options().recompute) return;
  if (!rerun) {
    throw Error("[Engine] unit '", state_->unit.name(),
                "' is recomputed, so its arguments are kept by value, but one cannot be copied, or "
                "is or holds a pointer, reference, view or generator. Pass values, or turn "
                "recompute off for this unit");
  }
  state_->recomputation = std::make_unique<Recomputation>(
      state_->module, state_->inputs, std::move(rerun), state_->handle.driver().model().device());
}

void Call::finish(const std::vector<at::Tensor*>& outputs) {
  auto& unit = state_->unit;
  auto& driver = state_->handle.driver();
  if (driver.is_observed()) {
    Tensors returned;
    for (const auto* output : outputs) returned.push_back(*output);
    driver.notify({PassEvent::Kind::kReturn, &unit, returned});
  }
  // Unbinding checks this too, but may defer the result to the step, and an evaluation has none.
  if (!at::GradMode::is_enabled() && unit.checksums_bound_weights()) {
    driver.guarded([&] {
      unit.check_parameters();
      unit.check_bound_weights(true);
    });
  }
  for (auto* output : outputs) {
    if (unit.shares_memory_with(*output)) *output = output->clone();
  }
  const bool gated = at::GradMode::is_enabled() && std::ranges::any_of(outputs, [](auto* output) {
                       return output->requires_grad();
                     });
  state_->decide_on_recomputation(outputs);
  const bool recomputed = gated && state_->install_gate(outputs);
  driver.notify({.kind = PassEvent::Kind::kCallEnd, .unit = &unit, .recomputed = recomputed});
  state_->end(gated);
}

void Call::fail() const {
  std::throw_with_nested(
      Error("[forward] in unit '", state_->unit.name(), "': ", cause_of(std::current_exception())));
}

}  // namespace tandem::detail
