// The part of PassDriver that ends a step, and changes the weights in other ways.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "engine/offloaded_update.h"
#include "engine/pass_driver.h"
#include "engine/slice.h"
#include "kernels/choice.h"

namespace tandem::detail {

void PassDriver::finish_gradients(const char* call) {
  std::vector<std::uint8_t> used;
  for (const auto* parameter : model_.parameters()) used.push_back(parameter->used ? 1 : 0);
  used.push_back(kernels::has_unshared_faults() ? 1 : 0);
  executor_->recorder().set_training(true);
  // The root's reduction runs while the hosts exchange these flags.
  schedule_->reduce_root();
  execute();
  const auto merge = [&] { world_.host().merge_flags(model_.label(call), used); };
  if (world_.size() > 1) {
    record_span("wait", "for the other ranks", merge);
  } else {
    merge();
  }
  if (used.back() != 0) kernels::share_faults(world_);
  used.pop_back();
  gradients_finished_ = true;
  schedule_->drain();
  schedule_->sum_replicas();
  execute();
  for (std::size_t i = 0; i < used.size(); ++i) {
    auto& parameter = *model_.parameters()[i];
    parameter.slice.mutable_grad() =
        used[i] != 0 ? parameter.slice_gradient.detach() : at::Tensor();
  }
}

std::vector<Unit*> PassDriver::units_with_gradients() const {
  auto units = model_.scheduled_units();
  std::erase_if(units, [&](const Unit* unit) { return !schedule_->has_gradient(unit->index()); });
  return units;
}

void PassDriver::drain() {
  schedule_->drain();
  execute();
}

void PassDriver::update_offloaded(const std::shared_ptr<OffloadedUpdate>& update) {
  executor_->allocate_offload_buffers(update->buffer_bytes());
  schedule_->update_offloaded(update->chunks());
  try {
    execute(update.get());
  } catch (...) {
    // Waiting for the transfers could hang, behind a collective that another rank never joins.
    world_.retire(update);
    throw;
  }
}

void PassDriver::record_span(const char* kind, const char* name,
                             const std::function<void()>& work) {
  executor_->recorder().enclose(kind, name, work, [this] { return executor_->compute(); });
}

Stalls PassDriver::end_step() {
  for (auto* parameter : model_.parameters()) {
    parameter->used = false;
    parameter->slice.mutable_grad().reset();
  }
  gradients_finished_ = false;
  backward_calls_ = 0;
  schedule_->end_step();
  model_.original_storage().invalidate(OriginalStorage::kTrained);
  publish_weights(false);
  return executor_->recorder().end_step(executor_->compute());
}

void PassDriver::change_weights(const char* call, const std::function<bool()>& change,
                                const std::vector<Unit*>& units) {
  check_idle(call);
  model_.check_unmodified();
  check_untracked_writes(call);  // like any host exchange, this proves that all ranks are here
  drain();
  const at::NoGradGuard no_grad;
  phase_ = Phase::kEdit;
  const auto leave = c10::make_scope_exit([this] { phase_ = Phase::kIdle; });
  if (!change()) return;
  model_.original_storage().invalidate(OriginalStorage::kAll);
  publish_weights(true, units);
}

void PassDriver::write_slices(const char* call, const std::function<void()>& write) {
  change_weights(call, [&] {
    model_.allow_slice_writes();
    guarded([&] {
      write();
      model_.check_unmodified();
    });
    return true;
  });
}

void PassDriver::check_untracked_writes(const char* call) {
  std::uint8_t written = model_.untracked_write_flag().item<bool>() ? 1 : 0;
  world_.host().merge_flags(model_.label(call), {&written, 1});
  if (written != 0) throw_untracked_write();
}

void PassDriver::publish_weights(bool frozen_too, const std::vector<Unit*>& units) {
  ++weights_version_;
  last_called_ = std::numeric_limits<int>::max();
  call_spans_.clear();
  at::autocast::clear_cache();
  if (frozen_too) guarded([&] { model_.frozen_fp8_scales().cast_inline(world_); });
  for (const auto& unit : model_.units()) unit->weights_changed();
  std::vector<int> written(units.size());
  std::ranges::transform(units, written.begin(), &Unit::index);
  schedule_->weights_changed(frozen_too, written);
  execute();
}

}  // namespace tandem::detail
