#include "engine/optimizers.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <iomanip>
#include <set>
#include <unordered_map>

#include "engine/slice.h"
#include "optim/named_state.h"
#include "optim/stock.h"

namespace tandem::detail {
namespace {

// Finds groups that were chosen by the slices' dim(). That the program asked for it proves nothing
// by itself. But the group that was meant to decay has then stayed empty, or all slices decay
// alike.
void check_groups(const Optimizers& optimizers, const Model& model) {
  bool asked_dim_alone = false;
  const Parameter* matrix = nullptr;
  for (const auto* parameter : model.parameters()) {
    const auto queries = take_shape_queries(parameter->slice);
    asked_dim_alone |= queries.dim_alone;
    if (matrix == nullptr && queries.shape && parameter->shape.size() >= 2) matrix = parameter;
  }
  // One with a preconditioner has made its groups itself.
  if (matrix == nullptr || !preconditioned(optimizers).empty()) return;

  std::set<double> decays;
  double decay_of_empty = -1;
  int groups = 0;
  for (const auto* optimizer : optimizers) {
    for (const auto& group : optimizer->param_groups()) {
      ++groups;
      const double decay = weight_decay_of(group.options());
      if (group.params().empty()) {
        decay_of_empty = std::max(decay_of_empty, decay);
      } else {
        decays.insert(decay);
      }
    }
  }
  const bool misses_decay = decays.empty() || decay_of_empty > *decays.begin();
  const bool all_alike = decays.size() == 1 && (groups > 1 || decays.contains(0));
  if (!misses_decay && !(asked_dim_alone && all_alike)) return;
  throw Error(
      "[step] the optimizer's groups seem to be chosen by dim() or sizes() of the slices, "
      "but those are all flat: '",
      matrix->name(), "' has shape ", at::IntArrayRef(matrix->shape),
      ". Ask the slices for neither, and use `shape` from engine.named_parameters()");
}

void check_takes_pieces(const torch::optim::Optimizer& optimizer, const EngineOptions& options) {
  if (dynamic_cast<const Optimizer*>(&optimizer) != nullptr) return;
  throw Error("[step] ", c10::demangle(typeid(optimizer).name()),
              options.offload != Offload::kNone
                  ? " cannot update offloaded slices, since it keeps its state itself"
                  : " cannot update a state_dtype of bf16, since it would round small updates away",
              "; use tandem::AdamW or tandem::SGD, or derive your own from "
              "tandem::ElementwiseOptimizer");
}

// The program may have replaced it, and the kernels take its address.
void check_slice_gradient(const Parameter& parameter, at::Device device) {
  const auto& slice = parameter.slice;
  const auto& gradient = slice.grad();
  if (gradient.device() == device && gradient.scalar_type() == slice.scalar_type() &&
      gradient.dim() == 1 && gradient.numel() == slice.numel() && gradient.is_contiguous())
    return;
  throw Error("[step] grad() of the slice of '", parameter.name(), "' is ", gradient.scalar_type(),
              " of shape ", gradient.sizes(), " on ", gradient.device(), ", and must be ",
              slice.numel(), " contiguous ", slice.scalar_type(), " on ", device,
              "; change the engine's gradient in place");
}

}  // namespace

void check_optimizers(const Optimizers& optimizers, const Model& model,
                      const EngineOptions& options) {
  std::unordered_map<const void*, int> uses;
  for (const auto* parameter : model.parameters()) uses[parameter->slice.unsafeGetTensorImpl()] = 0;
  const auto name_of = [&](const at::Tensor& tensor) {
    for (const auto* parameter : model.parameters()) {
      if (parameter->tensor.is_same(tensor) || parameter->slice.is_same(tensor)) {
        return concat("parameter '", parameter->name(), "'");
      }
    }
    return concat("a tensor of shape ", tensor.sizes());
  };

  if (optimizers.empty()) throw Error("[step] there is no optimizer");
  for (auto* optimizer : optimizers) {
    if (optimizer == nullptr) throw Error("[step] an optimizer is null");
    if (is_lbfgs(*optimizer)) {
      throw Error(
          "[step] LBFGS needs the whole gradient; use an optimizer that works element by element");
    }
    if (updates_pieces(options)) check_takes_pieces(*optimizer, options);
    for (const auto& group : optimizer->param_groups()) {
      for (const auto& tensor : group.params()) {
        const auto use = uses.find(tensor.unsafeGetTensorImpl());
        if (use == uses.end()) {
          throw Error("[step] the optimizer holds ", name_of(tensor),
                      ", which is not one of this "
                      "engine's slices and would never be updated. Build it from "
                      "engine.parameters(), not from the model's parameters()");
        }
        if (++use->second > 1) {
          throw Error("[step] ", name_of(tensor),
                      " would be updated twice; put each slice in one "
                      "group of one optimizer");
        }
      }
    }
  }
  check_groups(optimizers, model);
}

std::vector<std::string> describe_learning_rates(const Optimizers& optimizers) {
  std::vector<std::string> lines;
  for (const auto* optimizer : optimizers) {
    for (const auto& group : optimizer->param_groups()) {
      try {
        lines.push_back(concat("learning rate ", std::setprecision(12), group.options().get_lr(),
                               " in group ", lines.size()));
      } catch (const c10::Error&) {  // a user's own options need not have one
        lines.emplace_back("a group without a learning rate");
      }
    }
  }
  return lines;
}

std::vector<Optimizer*> preconditioned(const Optimizers& optimizers) {
  std::vector<Optimizer*> found;
  for (auto* each : optimizers) {
    auto* ours = dynamic_cast<Optimizer*>(each);
    if (ours != nullptr && ours->placement().preconditioner) found.push_back(ours);
  }
  return found;
}

void run_optimizers(const Optimizers& optimizers, const StepTotals::Decision& decision) {
  for (auto* optimizer : optimizers) {
    if (auto* ours = dynamic_cast<Optimizer*>(optimizer)) {
      ours->update(decision.divisor, decision.record->skip());
      continue;
    }
    if (decision.record->result().skipped()) continue;
    for (const auto& group : optimizer->param_groups()) {
      for (const auto& slice : group.params()) {
        if (slice.grad().defined()) slice.grad().div_(decision.divisor);
      }
    }
    optimizer->step();
  }
}

std::vector<OptimizerWork> work_of(const Optimizers& optimizers, const Model& model,
                                   UpdatePass pass) {
  std::unordered_map<const void*, const Parameter*> parameters;
  for (const auto* parameter : model.parameters())
    parameters[parameter->slice.unsafeGetTensorImpl()] = parameter;

  std::vector<OptimizerWork> work;
  for (auto* each : optimizers) {
    auto& [optimizer, slices] =
        work.emplace_back(OptimizerWork{dynamic_cast<Optimizer*>(each), {}});
    reserve_host_state(*optimizer);
    for (const auto& group : optimizer->param_groups()) {
      const bool accumulates =
          optimizer->placement().preconditioner && &group == &optimizer->param_groups().front();
      if (pass == UpdatePass::kAccumulate && !accumulates) continue;
      for (auto& slice : slices_with_state(*optimizer, group)) {
        if (pass == UpdatePass::kUpdate && accumulates) {
          slice.tensors.state.clear();
          slice.tensors.steps.reset();
        }
        const auto& parameter = *parameters.at(slice.slice);
        check_slice_gradient(parameter, model.device());
        slice.origin = slice_origin(parameter);
        slices.push_back(std::move(slice));
      }
    }
  }
  return work;
}

kernels::SliceOrigin slice_origin(const Parameter& parameter) {
  return {parameter.key, parameter.slot.begin};
}

}  // namespace tandem::detail
