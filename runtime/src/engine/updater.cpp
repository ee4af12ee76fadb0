#include "engine/updater.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "device/host_memory.h"
#include "engine/offloaded_update.h"
#include "engine/slice.h"
#include "kernels/table.h"
#include "optim/pieces.h"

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

// How much of a bf16 tensor is copied to fp32 at once. Each launch then takes longer than to queue
// it.
std::int64_t most_widened(const EngineOptions& options) {
  return std::min(options.offload_chunk, std::int64_t{1} << 22);
}

}  // namespace

Updater::Updater(PassDriver& passes, const EngineOptions& options)
    : passes_(passes), options_(options), totals_(passes.world(), options) {
  if (options.offload == Offload::kNone) return;
  auto& host = HostMemory::of(passes.world());
  host.measure();
  host.set_state_dtype(options.state_dtype);
}

std::uint64_t Updater::step_key() {
  return kernels::mix_keys(options_.rounding_seed, totals_.state().updates);
}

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
    const auto divisor = totals_.take_normaliser();
    if (options_.state_dtype == at::kFloat) {
      for (const auto& gradient : gradients) gradient.div_(divisor);
    } else {
      normalise_bf16_gradients(divisor);
    }
    if (has_partial_slices(passes_.model())) clipping_check_.emplace(gradients);
  });
}

// On a GPU, `div_` would first round the divisor to bf16.
void Updater::normalise_bf16_gradients(const at::Tensor& divisor) {
  const auto round = kernels::table_for(divisor.device(), at::kBFloat16).round_to_bf16;
  const auto key = kernels::mix_keys(step_key(), kernels::key_of("normalised gradients"));
  const auto most = most_widened(options_);
  for (const auto* parameter : passes_.model().parameters()) {
    const auto& gradient = parameter->slice.grad();
    if (!gradient.defined()) continue;
    const auto origin = slice_origin(*parameter);
    for (std::int64_t start = 0; start < gradient.numel(); start += most) {
      const auto part = gradient.slice(0, start, start + most);
      round(part.to(at::kFloat).div_(divisor), part, false,
            {kernels::mix_keys(key, origin.key), origin.first + start});
    }
  }
}

void Updater::run_pass(const Optimizers& optimizers, const StepTotals::Decision& decision,
                       UpdatePass pass) {
  auto work = work_of(optimizers, passes_.model(), pass);
  const UpdateStep step{.divisor = decision.divisor,
                        .skip = decision.record->skip(),
                        .step_key = step_key(),
                        .most_widened = most_widened(options_),
                        .pass = pass};
  if (options_.offload == Offload::kNone) {
    for (auto& [optimizer, slices] : work) update_pieces(*optimizer, std::move(slices), step);
    return;
  }
  passes_.update_offloaded(
      std::make_shared<OffloadedUpdate>(passes_.world(), passes_.model().scheduled_units(),
                                        std::move(work), options_.offload_chunk, step));
}

void Updater::update(const Optimizers& optimizers, const StepTotals::Decision& decision) {
  for (auto* optimizer : preconditioned(optimizers)) {
    run_pass({optimizer}, decision, UpdatePass::kAccumulate);
    optimizer->placement().preconditioner->transform(passes_.world());
  }
  if (!updates_pieces(options_)) return run_optimizers(optimizers, decision);
  run_pass(optimizers, decision, UpdatePass::kUpdate);
}

StepStats Updater::step(const Optimizers& optimizers) {
  auto& model = passes_.model();
  passes_.check_idle("step");
  record_shape_queries(false);
  check_optimizers(optimizers, model, options_);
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
    for (auto* optimizer : preconditioned(optimizers)) {
      settings.push_back(
          optimizer->placement().preconditioner->prepare(optimizer->param_groups().at(0)));
    }
    passes_.world().host().require_same(model.label("engine.step"), settings);
    passes_.drain();  // an evaluation since finish_gradients may have started gathers
    const auto decide_and_update = [&] {
      const auto decision =
          totals_.decide(grad_shards_of(first_replicas(passes_.units_with_gradients())),
                         model.untracked_write_flag());
      record = decision.record;
      model.allow_slice_writes();
      update(optimizers, decision);
    };
    passes_.record_span("update", "update", [&] {
      passes_.budget().measure_update(decide_and_update,
                                      [&] { return record->result().skipped(); });
    });
    ++totals_.state().updates;
    record->set_stalls(passes_.end_step());
    totals_.check_finished_step();
  });
  return StepStats(std::move(record));
}

void Updater::check_all_steps() {
  passes_.guarded([&] { totals_.check_all_steps(); });
}

}  // namespace tandem::detail
