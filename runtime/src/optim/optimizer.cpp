#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "optim/named_state.h"
#include "optim/pieces.h"
#include "optim/state_codec.h"
#include "optim/stock.h"
#include "tandem/error.h"
#include "tandem/optim.h"

namespace tandem {
namespace {

[[noreturn]] void throw_no_archive() {
  throw Error(
      "[Optimizer] its state is sharded, so an archive would hold one rank's part of it; use "
      "tandem::Checkpoints");
}

// The names become parts of a checkpoint's keys, beside "step".
void check_schema(const OptimizerSchema& schema) {
  const auto check_name = [](const char* what, const std::string& name) {
    constexpr std::string_view kAllowed =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
    if (!name.empty() && name.find_first_not_of(kAllowed) == std::string::npos) return;
    throw Error("[Optimizer] ", what, " is named '", name,
                "'; use one or more letters, digits, '_' or '-'");
  };
  check_name("the algorithm", schema.algorithm);
  const auto names = detail::state_names(schema);
  for (const auto& name : names) {
    check_name("a state tensor", name);
    if (name != "step" && std::ranges::count(names, name) == 1) continue;
    throw Error("[Optimizer] the state of ", schema.algorithm, " has the name '", name, "' ",
                name == "step" ? "which is that of the step count" : "twice",
                "; give each tensor a name of its own");
  }
}

void check_defaults(const OptimizerSchema& schema, torch::optim::OptimizerOptions* defaults) {
  const auto refuse = [&](const char* fault) {
    throw Error("[Optimizer] the default options of ", schema.algorithm, " ", fault,
                "; pass libtorch's, such as torch::optim::SGDOptions, or derive your own from "
                "torch::optim::OptimizerCloneableOptions and override get_lr and set_lr");
  };
  if (defaults == nullptr) return refuse("are null");
  try {
    defaults->clone()->set_lr(defaults->get_lr());
  } catch (const c10::Error&) {
    refuse("cannot be cloned or have no learning rate");
  }
}

}  // namespace

std::vector<std::string> detail::state_names(const OptimizerSchema& schema) {
  auto names = schema.state;
  names.insert(names.end(), schema.optional_state.begin(), schema.optional_state.end());
  return names;
}

std::optional<detail::StateCodec> detail::state_codec(const torch::optim::Optimizer& optimizer) {
  const auto* ours = dynamic_cast<const Optimizer*>(&optimizer);
  return ours != nullptr ? named_state_codec(*ours) : stock_state_codec(optimizer);
}

Optimizer::Optimizer(OptimizerSchema schema,
                     const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     std::unique_ptr<torch::optim::OptimizerOptions> defaults)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                              std::move(defaults)),
      schema_(std::move(schema)),
      placement_(std::make_shared<detail::OptimizerPlacement>()) {
  check_schema(schema_);
  check_defaults(schema_, defaults_.get());
  for (const auto& group : groups) add_param_group(group);
  detail::reserve_host_state(*this, false);
}

at::Tensor Optimizer::step(LossClosure /*closure*/) {
  throw Error(
      "[Optimizer] write engine.step(optimizer) for optimizer.step(); a Trainer does so itself");
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { throw_no_archive(); }

void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { throw_no_archive(); }

bool Optimizer::needs_state(const std::string& /*name*/,
                            const torch::optim::OptimizerOptions& /*options*/) const {
  return true;
}

std::vector<OptimizerSlice> Optimizer::slices_to_update(
    const torch::optim::OptimizerParamGroup& group) {
  std::vector<OptimizerSlice> slices;
  for (auto& piece : detail::pieces_to_update(*this, group))
    slices.push_back(std::move(piece.tensors));
  return slices;
}

void ElementwiseOptimizer::update(const at::Tensor& divisor, const at::Tensor& skip) {
  if (skip.item<float>() != 0) return;
  for (const auto& group : param_groups_) {
    const auto slices = slices_to_update(group);
    std::vector<at::Tensor> counts;
    for (const auto& slice : slices) {
      slice.gradient.div_(divisor);
      if (slice.steps.defined()) counts.push_back(slice.steps.add_(1));
    }
    // One copy from the device for the group, not one for each slice.
    const auto steps = counts.empty() ? at::zeros({std::ssize(slices)}, at::kLong)
                                      : at::stack(counts).to(at::kCPU, at::kLong);
    for (std::size_t i = 0; i < slices.size(); ++i)
      update_slice(slices[i], group.options(), steps.const_data_ptr<std::int64_t>()[i]);
  }
}

}  // namespace tandem
