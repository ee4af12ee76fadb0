#include "cost/tape.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "schedule/fp8_rule.h"

namespace tandem::detail::cost {
namespace {

// An H200's trace shows about 300 G elements a second, whatever the operation and the dtype.
constexpr double kCyclesPerStridedElement = 0.87;

Workload trace_modes(const Job& job, bool cuda, int micro_batches,
                     const std::function<void(Tape&)>& run) {
  Workload workload;
  for (const auto mode : {Tape::Mode::kTraining, Tape::Mode::kRecomputed, Tape::Mode::kInference}) {
    Tape tape(job, cuda, mode, mode == Tape::Mode::kInference ? 1 : micro_batches);
    run(tape);
    tape.describe(workload);
  }
  return workload;
}

// Moves `stage` by `steps` times its difference from `next`.
void extrapolate(Stage& stage, const Stage& next, double steps) {
  const auto move = [steps](auto& value, const auto& toward) {
    value = value + ((toward + (value * -1)) * steps);
  };
  for (const auto passes : {&Stage::training, &Stage::recomputed}) {
    for (const auto direction : {&Passes::forward, &Passes::backward}) {
      auto& pass = stage.*passes.*direction;
      const auto& other = next.*passes.*direction;
      move(pass.work, other.work);
      move(pass.rise, other.rise);
      move(pass.change, other.change);
      move(pass.opening, other.opening);
    }
  }
}

}  // namespace

Symbol Symbol::detached() const {
  auto copy = *this;
  copy.slot = -1;
  return copy;
}

Symbol Symbol::shape() const {
  auto copy = *this;
  copy.memory.reset();
  return copy;
}

Symbol Symbol::reshaped(double count) const {
  auto copy = *this;
  copy.rows = elements() / count;
  copy.columns = count;
  return copy;
}

Symbol Symbol::like() const { return with_columns(columns); }

Symbol Symbol::with_columns(double count) const {
  return tape->tensor(rows, count, width, is_logits);
}

Symbol Symbol::with_width(double bytes_per_element) const {
  return tape->tensor(rows, columns, bytes_per_element, is_logits);
}

Work strided_kernel(double elements) {
  return {.cycles = kCyclesPerStridedElement * elements, .launches = 1};
}

Tape::Tape(const Job& job, bool cuda, Mode mode, int micro_batches)
    : job_(job),
      cuda_(cuda),
      mode_(mode),
      micro_batches_(micro_batches),
      is_recording_(mode != Mode::kInference) {}

Weights& Tape::weights_in_making() {
  if (is_building_unit_) return units_.back();
  return units_.empty() ? early_root_ : late_root_;
}

Symbol Tape::parameter(std::int64_t rows, std::int64_t columns, bool is_frozen) {
  check_parameter_count(parameter_count_ += real(rows) * real(columns));
  auto& weights = weights_in_making();
  auto& counts = is_frozen ? weights.stored_frozen : weights.counts;
  // The root's gradient stays from one backward to the next, as do those in the shards.
  const bool stays = !is_building_unit_ || job_.writes_gradient_shards();
  parameters_.push_back({.unit = is_building_unit_ ? static_cast<int>(units_.size()) - 1 : -1,
                         .index = counts.size(),
                         .is_written = stays && job_.micro_batches > job_.together()});
  if (is_building_unit_ && !is_frozen && rows > 1)
    weights.matrices[counts.size()] = {{rows}, columns};
  counts.push_back(rows * columns);
  return {.tape = this,
          .rows = real(rows),
          .columns = real(columns),
          .width = real(job_.width),
          .slot = is_frozen ? -1 : slots_++,
          .parameter = static_cast<int>(parameters_.size()) - 1};
}

Symbol Tape::experts(std::int64_t count, std::int64_t chosen, std::int64_t rows,
                     std::int64_t columns, bool is_frozen) {
  check_parameter_count(real(count) * real(rows) * real(columns));
  auto weight = parameter(count * rows, columns, is_frozen);
  auto& weights = weights_in_making();
  const auto index = parameters_.back().index;
  (is_frozen ? weights.frozen_experts : weights.experts).insert(index);
  weights.inactive += real(count - chosen) * real(rows) * real(columns);
  if (is_building_unit_ && !is_frozen) weights.matrices[index] = {{rows}, columns, count};
  common_experts_ = std::gcd(common_experts_, count);
  weight.rows /= job_.expert_size;
  return weight;
}

void Tape::mark_joined(const Symbol& weight, const std::vector<std::int64_t>& rows) {
  const auto& state = parameters_[weight.parameter];
  if (state.unit >= 0 && weight.needs_gradient())
    units_[state.unit].matrices[state.index].rows = rows;
}

void Tape::mark_embedding(const Symbol& weight) {
  const auto& state = parameters_[weight.parameter];
  if (state.unit >= 0 && weight.needs_gradient()) units_[state.unit].matrices.erase(state.index);
}

void Tape::note_heads(std::int64_t heads) { common_heads_ = std::gcd(common_heads_, heads); }

void Tape::add_unit(const std::function<void()>& build, bool is_recomputable) {
  units_.push_back({.is_recomputable = is_recomputable});
  is_building_unit_ = true;
  build();
  is_building_unit_ = false;
}

void Tape::allow_fp8(const Symbols& joined) {
  if (!job_.fp8 || joined.empty() || parameters_[joined[0].parameter].unit < 0) return;
  std::vector<std::int64_t> outputs;
  outputs.reserve(joined.size());
  for (const auto& weight : joined) outputs.push_back(std::llround(weight.rows));
  switch (fp8_fit(outputs, std::llround(joined[0].columns), job_.fp8_min_width)) {
    case Fp8Fit::kTooSmall: fp8_layers_.too_small += std::ssize(joined); return;
    case Fp8Fit::kMisshapen: fp8_layers_.misshapen += std::ssize(joined); return;
    case Fp8Fit::kFits: fp8_layers_.in_fp8 += std::ssize(joined); break;
  }
  for (const auto& weight : joined) {
    auto& state = parameters_[weight.parameter];
    auto& unit = units_[state.unit];
    state.is_in_fp8 = true;
    (weight.needs_gradient() ? unit.in_fp8 : unit.frozen_in_fp8).insert(state.index);
  }
}

Symbol Tape::call_unit(int unit, const Symbol& x, const Forward& forward) {
  if (calls_.empty()) nodes_.push_back({.opens = &before_.backward});
  // Consecutive calls share a gather and a reduction, and so a stage.
  if (calls_.empty() || calls_.back().unit != unit) calls_.push_back({unit});
  auto& passes = calls_.back().passes;
  pass_ = &passes.forward;
  const auto earlier_nodes = nodes_.size();
  auto y = forward(x);
  calls_.back().has_backward = y.needs_gradient();
  if (mode_ == Mode::kRecomputed && units_[unit].is_recomputable && nodes_.size() > earlier_nodes) {
    nodes_.resize(earlier_nodes);
    add_node({x}, {&y}, [this, x, forward](const Symbols& gradients) {
      return Symbols{recompute(x, forward, gradients[0])};
    });
  }
  nodes_.push_back({.opens = &passes.backward});
  return y;
}

Symbol Tape::recompute(const Symbol& x, const Forward& forward, const Symbol& gradient) {
  auto leaf = x;
  if (leaf.needs_gradient()) leaf.slot = slots_++;
  const auto earlier_nodes = nodes_.size();
  is_recording_ = true;
  const auto y = forward(leaf);
  is_recording_ = false;
  // The largest magnitude of a gradient does not cross the gate, in either direction.
  const auto without_amax = [](Symbol symbol) {
    symbol.has_amax = false;
    return symbol;
  };
  accumulate(y, without_amax(gradient));
  run_backward(earlier_nodes);
  return without_amax(take_gradient(leaf.slot));
}

void Tape::begin_head() { pass_ = &after_.forward; }

void Tape::finish(const Symbols& losses) {
  if (std::exchange(is_recording_, false)) {
    pass_ = &after_.backward;
    for (const auto& loss : losses) accumulate(loss, loss.like());
    run_backward(0);
  }
  pass_ = &uncounted_;
}

void Tape::hold(double bytes, bool is_logits) {
  (is_logits ? pass_->change.logits : pass_->change.activations) += bytes;
  if (pass_->change.total() > pass_->rise.total()) pass_->rise = pass_->change;
}

Symbol Tape::tensor(double rows, double columns, double width, bool is_logits) {
  Symbol symbol{this, rows, columns, width, is_logits};
  const double bytes = symbol.bytes();
  hold(bytes, is_logits);
  symbol.memory = {this, [bytes, is_logits](Tape* tape) { tape->hold(-bytes, is_logits); }};
  return symbol;
}

void Tape::borrow(double bytes, bool is_logits) {
  hold(bytes, is_logits);
  hold(-bytes, is_logits);
}

void Tape::add(const Work& work) {
  if (work.all_to_alls() > 0 && pass_->work.all_to_alls() == 0) pass_->opening = pass_->work;
  pass_->work = pass_->work + work;
}

void Tape::repeat(double times, const std::function<void()>& body) {
  if (times <= 0) return;
  const auto earlier = std::exchange(pass_->work, {});
  body();
  pass_->work = earlier + (pass_->work * times);
}

void Tape::record(const Symbols& inputs, const std::vector<Symbol*>& outputs, Backward backward) {
  if (is_recording_ && std::ranges::any_of(inputs, &Symbol::needs_gradient))
    add_node(inputs, outputs, std::move(backward));
}

void Tape::add_node(const Symbols& inputs, const std::vector<Symbol*>& outputs, Backward backward) {
  auto& node = nodes_.emplace_back();
  node.backward = std::move(backward);
  for (const auto& input : inputs) {
    node.inputs.push_back(input.shape());
    if (input.parameter >= 0 && input.needs_gradient()) ++parameters_[input.parameter].uses;
  }
  for (auto* output : outputs) node.outputs.push_back(output->slot = slots_++);
}

bool Tape::write_gradient(const Symbol& weight) {
  return std::exchange(parameters_[weight.parameter].is_written, true);
}

bool Tape::is_in_fp8(const Symbol& weight) const {
  return weight.parameter >= 0 && parameters_[weight.parameter].is_in_fp8;
}

// As autograd does on one thread: in the reverse of their creation, and each node lets go of its
// gradients and its saved tensors before its results are added up.
void Tape::run_backward(std::size_t kept) {
  while (nodes_.size() > kept) {
    auto node = std::move(nodes_.back());
    nodes_.pop_back();
    if (node.opens != nullptr) pass_ = node.opens;
    Symbols gradients;
    gradients.reserve(node.outputs.size());
    for (const auto slot : node.outputs) gradients.push_back(take_gradient(slot));
    auto results =
        std::ranges::any_of(gradients, &Symbol::defined) ? node.backward(gradients) : Symbols();
    gradients.clear();
    node.backward = nullptr;
    results.resize(node.inputs.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      accumulate(node.inputs[i], std::move(results[i]));
      if (node.inputs[i].parameter >= 0 && node.inputs[i].needs_gradient()) deliver(node.inputs[i]);
    }
  }
}

Symbol Tape::take_gradient(std::int64_t slot) {
  const auto entry = gradients_.extract(slot);
  return entry ? entry.mapped() : Symbol();
}

void Tape::accumulate(const Symbol& input, Symbol gradient) {
  if (!input.needs_gradient() || !gradient.defined()) return;
  auto& sum = gradients_[input.slot];
  if (!sum.defined()) {
    sum = std::move(gradient);
    return;
  }
  add(dense_kernel(3 * sum.bytes()));
  if (sum.is_view || sum.memory.use_count() > 1) sum = sum.like();
  sum.has_amax = false;
}

// The engine's hook copies or adds a gradient into the fp32 buffer. Each call of a unit has a hook
// of its own.
void Tape::deliver(const Symbol& weight) {
  auto& state = parameters_[weight.parameter];
  if (state.unit < 0 && --state.uses > 0) return;
  const auto gradient = take_gradient(weight.slot);
  if (!gradient.defined()) return;
  const bool adds = write_gradient(weight);
  if (adds && is_half_on_cpu()) borrow(weight.elements() * kFloat);
  add(weight.width < kFloat ? strided_kernel(weight.elements())
                            : dense_kernel((adds ? 3 : 2) * weight.bytes()));
}

void Tape::describe(Workload& workload) const {
  workload.early_root = early_root_;
  workload.late_root = late_root_;
  workload.units = units_;
  workload.fp8_layers = fp8_layers_;
  workload.calls.resize(calls_.size());
  const auto fill = [&](Stage& stage, const Passes& passes) {
    if (mode_ == Mode::kInference) {
      stage.inference = passes.forward;
    } else {
      (mode_ == Mode::kTraining ? stage.training : stage.recomputed) = passes;
    }
  };
  fill(workload.before, before_);
  for (std::size_t i = 0; i < calls_.size(); ++i) {
    workload.calls[i].unit = calls_[i].unit;
    if (mode_ == Mode::kTraining) workload.calls[i].has_backward = calls_[i].has_backward;
    fill(workload.calls[i], calls_[i].passes);
  }
  fill(workload.after, after_);
}

// From the second micro-batch on, each adds the same, so no more than three need to be run.
Workload trace_workload(const Job& job, bool cuda, const std::function<void(Tape&)>& run) {
  const double whole = std::min(std::floor(job.together()), 2.0);
  auto workload = trace_modes(job, cuda, static_cast<int>(whole), run);
  const double more = job.together() - whole;
  if (more == 0) return workload;
  const auto next = trace_modes(job, cuda, static_cast<int>(whole) + 1, run);
  extrapolate(workload.before, next.before, more);
  for (std::size_t i = 0; i < next.calls.size(); ++i)
    extrapolate(workload.calls[i], next.calls[i], more);
  extrapolate(workload.after, next.after, more);
  return workload;
}

}  // namespace tandem::detail::cost
