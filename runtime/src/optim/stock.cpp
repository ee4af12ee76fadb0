#include "optim/stock.h"

#include <ATen/ATen.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <array>
#include <cstdint>
#include <utility>

namespace tandem::detail {
namespace {

namespace optim = torch::optim;

/// `tensors_of` returns pointers to a state's tensors, in the schema's order.
template <typename State, typename TensorsOf>
StateCodec make_stock_codec(OptimizerSchema schema, TensorsOf tensors_of) {
  constexpr bool kCounts = requires(State state) { state.step(); };
  StateCodec codec{.schema = std::move(schema), .needs_state = stock_needs_state};
  codec.read = [tensors_of](optim::OptimizerParamState& base) {
    auto& state = static_cast<State&>(base);
    SliceState result;
    for (const auto* tensor : tensors_of(state)) result.tensors.push_back(*tensor);
    if constexpr (kCounts) result.steps = at::scalar_tensor(state.step(), at::kDouble);
    return result;
  };
  codec.allocate = [](const at::Tensor& slice, std::size_t /*index*/) {
    return at::empty_like(slice);
  };
  codec.make = [tensors_of](const SliceState& from, const at::Tensor& /*slice*/) {
    auto state = std::make_unique<State>();
    auto source = from.tensors.begin();
    for (auto* tensor : tensors_of(*state)) *tensor = *source++;
    if constexpr (kCounts) state->step(from.steps.item<std::int64_t>());
    return state;
  };
  return codec;
}

template <typename... Options>
double weight_decay_among(const optim::OptimizerOptions& options) {
  const auto of = [](const auto* known) { return known != nullptr ? known->weight_decay() : 0.0; };
  return (of(dynamic_cast<const Options*>(&options)) + ...);
}

}  // namespace

OptimizerSchema adam_schema(const char* algorithm) {
  return {.algorithm = algorithm,
          .state = {"exp_avg", "exp_avg_sq"},
          .optional_state = {"max_exp_avg_sq"}};
}

OptimizerSchema sgd_schema() {
  return {.algorithm = "SGD", .optional_state = {"momentum_buffer"}, .counts_steps = false};
}

bool stock_needs_state(const std::string& name, const optim::OptimizerOptions& options) {
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) return adam->amsgrad();
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options))
    return adamw->amsgrad();
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options))
    return sgd->momentum() != 0;
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options))
    return name == "grad_avg" ? rms->centered() : rms->momentum() > 0;
  return false;
}

std::optional<StateCodec> stock_state_codec(const optim::Optimizer& optimizer) {
  const auto of_adam = [](auto& state) {
    return std::array{&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  };
  // A subclass may have more state, which would silently be lost.
  const auto& type = typeid(optimizer);
  if (type == typeid(optim::AdamW))
    return make_stock_codec<optim::AdamWParamState>(adam_schema("AdamW"), of_adam);
  if (type == typeid(optim::Adam))
    return make_stock_codec<optim::AdamParamState>(adam_schema("Adam"), of_adam);
  if (type == typeid(optim::SGD)) {
    return make_stock_codec<optim::SGDParamState>(
        sgd_schema(), [](auto& state) { return std::array{&state.momentum_buffer()}; });
  }
  if (type == typeid(optim::RMSprop)) {
    return make_stock_codec<optim::RMSpropParamState>(
        {.algorithm = "RMSprop",
         .state = {"square_avg"},
         .optional_state = {"momentum_buffer", "grad_avg"}},
        [](auto& state) {
          return std::array{&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()};
        });
  }
  if (type != typeid(optim::Adagrad)) return std::nullopt;
  auto codec = make_stock_codec<optim::AdagradParamState>(
      {.algorithm = "Adagrad", .state = {"sum"}},
      [](auto& state) { return std::array{&state.sum()}; });
  codec.always_has_state = true;
  return codec;
}

double weight_decay_of(const optim::OptimizerOptions& options) {
  return weight_decay_among<optim::AdamWOptions, optim::AdamOptions, optim::SGDOptions,
                            optim::RMSpropOptions, optim::AdagradOptions>(options);
}

bool is_lbfgs(const optim::Optimizer& optimizer) {
  return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr;
}

}  // namespace tandem::detail
