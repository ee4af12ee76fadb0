#include "engine/updater.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "engine/slice.h"

namespace tandem::detail {
namespace {

Tensors grad_shards_of(const std::vector<Unit*>& units) {
  Tensors shards;
  for (auto* unit : units) shards.push_back(unit->gradients().grad_shard());
  return shards;
}

// So that each element counts once in the norm.
std::vector<Unit*> first_replicas(std::vector<Unit*> units) {
  std::erase_if(units, [](const Unit* unit) { return !unit->sharding().is_first_replica; });
  return units;
}

bool has_partial_slices(const Model& model) {
  return std::ranges::any_of(model.units(),
                             [](const auto& unit) { return unit->sharding().group.size > 1; });
}

}  // namespace

void Updater::backward(const at::Tensor& loss, const at::Tensor& weight) {
  passes_.backward(loss, [&] {
    totals_.add(loss, weight);
    return totals_.loss_gradient(loss);
  });
}

void Updater::finish_gradients() {
  passes_.check_idle("finish_gradients");
  if (passes_.gradients_finished()) return;
  passes_.guarded([&] {
    const at::NoGradGuard no_grad;
    passes_.finish_gradients("engine.finish_gradients");
    const auto gradients = grad_shards_of(passes_.units_with_gradients());
    totals_.normalise(gradients);
    if (has_partial_slices(passes_.model())) clipping_check_.emplace(gradients);
  });
}

StepStats Updater::step(const Optimizers& optimizers) {
  auto& model = passes_.model();
  passes_.check_idle("step");
  record_shape_queries(false);
  check_optimizers(optimizers, model);
  auto settings = describe_learning_rates(optimizers);
  settings.push_back(clipping_check_ ? clipping_check_->finish() : ClippingCheck::kUnscaled);
  clipping_check_.reset();
  model.check_unmodified();
  model.check_complete();
  std::shared_ptr<StepRecord> record;
  passes_.guarded([&] {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (!passes_.gradients_finished()) passes_.finish_gradients("engine.step");
    passes_.world().host().require_same(model.label("engine.step"), settings);
    passes_.drain();  // an evaluation since finish_gradients may have started gathers
    const auto update = [&] {
      const auto decision =
          totals_.decide(grad_shards_of(first_replicas(passes_.units_with_gradients())),
                         model.untracked_write_flag());
      record = decision.record;
      model.allow_slice_writes();
      run_optimizers(optimizers, decision);
    };
    passes_.record_span("update", "update", [&] {
      passes_.budget().measure_update(update, [&] { return record->result().skipped(); });
    });
    record->set_stalls(passes_.end_step());
    totals_.check_finished_step();
  });
  return StepStats(std::move(record));
}

void Updater::check_all_steps() {
  passes_.guarded([&] { totals_.check_all_steps(); });
}

}  // namespace tandem::detail
