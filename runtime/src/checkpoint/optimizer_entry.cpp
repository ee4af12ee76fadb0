#include <ATen/ATen.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <charconv>
#include <unordered_map>

#include "checkpoint/entries.h"
#include "engine/engine_state.h"
#include "optim/fused.h"
#include "tandem/optim.h"

namespace tandem::detail {
namespace {

namespace optim = torch::optim;

/// An optimizer's state for one slice, whatever class holds it. Absent parts are undefined.
struct SliceState {
  std::vector<at::Tensor> moments;
  at::Tensor steps;
};

/// How one class of optimizer keeps its state. A fused one and its stock twin read each other's.
struct Algorithm {
  std::string name;
  std::vector<std::string> moments;
  /// How many of the first moments there are whenever there is any state.
  std::size_t always;
  bool counts_steps;
  std::function<SliceState(optim::OptimizerParamState&)> read;
  std::function<std::unique_ptr<optim::OptimizerParamState>(const SliceState&)> make;
};

template <typename State, typename Moments>
Algorithm stock(Algorithm algorithm, Moments moments_of) {
  constexpr bool kCounts = requires(State state) { state.step(); };
  algorithm.read = [moments_of](optim::OptimizerParamState& base) {
    auto& state = static_cast<State&>(base);
    SliceState result;
    for (const auto* moment : moments_of(state)) result.moments.push_back(*moment);
    if constexpr (kCounts) result.steps = at::scalar_tensor(state.step(), at::kDouble);
    return result;
  };
  algorithm.make = [moments_of](const SliceState& from) {
    auto state = std::make_unique<State>();
    auto source = from.moments.begin();
    for (auto* moment : moments_of(*state)) *moment = *source++;
    if constexpr (kCounts) state->step(from.steps.item<std::int64_t>());
    return state;
  };
  return algorithm;
}

Algorithm fused(Algorithm algorithm) {
  algorithm.read = [](optim::OptimizerParamState& base) {
    const auto& tensors = dynamic_cast<FusedState&>(base).tensors;
    return SliceState{{tensors.begin(), tensors.end() - 1}, tensors.back()};
  };
  algorithm.make = [](const SliceState& from) {
    auto state = std::make_unique<FusedState>();
    for (const auto& moment : from.moments) {
      if (moment.defined()) state->tensors.push_back(moment);
    }
    const auto like = state->tensors.front().options();
    state->tensors.push_back(from.steps.defined() ? from.steps.to(like) : at::zeros({}, like));
    return state;
  };
  return algorithm;
}

Algorithm algorithm_of(const std::string& name, const optim::Optimizer& optimizer) {
  const auto adam = [](const char* kind) {
    return Algorithm{kind, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}, 2, true};
  };
  const auto adam_moments = [](auto& state) {
    return std::array{&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()};
  };
  const Algorithm sgd{"SGD", {"momentum_buffer"}, 1, false};
  const auto& type = typeid(optimizer);
  if (type == typeid(AdamW)) return fused(adam("AdamW"));
  if (type == typeid(SGD)) return fused(sgd);
  if (type == typeid(optim::AdamW))
    return stock<optim::AdamWParamState>(adam("AdamW"), adam_moments);
  if (type == typeid(optim::Adam)) return stock<optim::AdamParamState>(adam("Adam"), adam_moments);
  if (type == typeid(optim::SGD)) {
    return stock<optim::SGDParamState>(
        sgd, [](auto& state) { return std::array{&state.momentum_buffer()}; });
  }
  if (type == typeid(optim::RMSprop)) {
    return stock<optim::RMSpropParamState>(
        {"RMSprop", {"square_avg", "momentum_buffer", "grad_avg"}, 1, true}, [](auto& state) {
          return std::array{&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()};
        });
  }
  if (type == typeid(optim::Adagrad)) {
    return stock<optim::AdagradParamState>({"Adagrad", {"sum"}, 1, true},
                                           [](auto& state) { return std::array{&state.sum()}; });
  }
  throw Error("[Checkpoints] optimizer '", name, "' is a ", c10::demangle(type.name()),
              ", whose state is unknown; track its tensors with track(name, slice, parameter)");
}

/// How many moments a step gives each slice of a group with these options.
int count_moments(const optim::OptimizerOptions& options) {
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options))
    return adam->amsgrad() ? 3 : 2;
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options))
    return adamw->amsgrad() ? 3 : 2;
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options))
    return sgd->momentum() != 0 ? 1 : 0;
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options))
    return 1 + (rms->momentum() > 0 ? 1 : 0) + (rms->centered() ? 1 : 0);
  return 1;
}

std::string exact_text(double value) {
  char text[32];
  return {text, std::to_chars(std::begin(text), std::end(text), value).ptr};
}

class OptimizerEntry {
 public:
  OptimizerEntry(std::string name, optim::Optimizer& optimizer, NamedEngines engines)
      : name_(std::move(name)),
        optimizer_(optimizer),
        engines_(std::move(engines)),
        algorithm_(algorithm_of(name_, optimizer)) {
    members();
  }

  // From the options, since there is no state before the first step.
  std::int64_t expected_bytes() const {
    constexpr std::int64_t kStepCount = sizeof(double);
    std::int64_t bytes = 0;
    for (const auto& [path, engine, parameter, group] : members()) {
      if (!parameter->tensor.requires_grad()) continue;
      const int moments = count_moments(optimizer_.param_groups()[group].options());
      bytes += (moments * slice_bytes(*engine, parameter->slice)) + kStepCount;
    }
    return bytes;
  }

  void save(Snapshot& snapshot) const {
    snapshot.add_value(name_ + "/algorithm", algorithm_.name);
    for (std::size_t i = 0; i < optimizer_.param_groups().size(); ++i)
      snapshot.add_value(concat(name_, "/lr/", i),
                         exact_text(optimizer_.param_groups()[i].options().get_lr()));
    for (const auto& [path, engine, parameter, group] : members()) {
      snapshot.add_value(key("group", path), concat(group));
      const auto found = optimizer_.state().find(parameter->slice.unsafeGetTensorImpl());
      if (found == optimizer_.state().end() || parameter->slice.numel() == 0) continue;
      const auto state = algorithm_.read(*found->second);
      for (std::size_t i = 0; i < state.moments.size(); ++i) {
        if (!state.moments[i].defined()) continue;
        snapshot.add_slice(*engine, key(algorithm_.moments[i], path), state.moments[i],
                           parameter->shape, parameter->slot.begin);
      }
      // All ranks with a slice have the same count. That with the first one writes it.
      if (algorithm_.counts_steps && parameter->slot.begin == 0)
        snapshot.add_slice(*engine, key("step", path), state.steps, {}, 0);
    }
  }

  void restore(Restore& from) const {
    const auto& saved = from.value(name_ + "/algorithm");
    if (saved != algorithm_.name)
      throw Error("optimizer '", name_, "' was ", saved, " and is now ", algorithm_.name);
    for (const auto& [path, engine, parameter, group] : members()) {
      if (const auto then = from.number<int>(key("group", path)); then != group)
        throw Error("optimizer '", name_, "' had '", path, "' in group ", then, ", and now in ",
                    group);
      plan_state(from, path, *parameter);
    }
    from.check_all_taken(name_ + "/");
    for (std::size_t i = 0; i < optimizer_.param_groups().size(); ++i) {
      from.then([this, i, rate = from.number<double>(concat(name_, "/lr/", i))] {
        optimizer_.param_groups()[i].options().set_lr(rate);
      });
    }
  }

 private:
  struct Member {
    std::string path;
    const EngineState* engine;
    const Parameter* parameter;
    int group;
  };

  std::string key(const std::string& part, const std::string& path) const {
    return concat(name_, "/", part, "/", path);
  }

  // Anew each time, since groups may be added.
  std::vector<Member> members() const {
    std::unordered_map<const void*, Member> known;
    for (const auto& [name, engine] : engines_) {
      for (const auto* parameter : engine->model().parameters())
        known[parameter->slice.unsafeGetTensorImpl()] = {name + "/" + parameter->name(), engine,
                                                         parameter};
    }
    std::vector<Member> all;
    for (int group = 0; group < std::ssize(optimizer_.param_groups()); ++group) {
      for (const auto& slice : optimizer_.param_groups()[group].params()) {
        const auto found = known.find(slice.unsafeGetTensorImpl());
        if (found == known.end()) {
          throw Error(
              "[Checkpoints] optimizer '", name_,
              "' holds a tensor that is no slice of a tracked engine; track the engine first");
        }
        all.emplace_back(found->second).group = group;
      }
    }
    return all;
  }

  void plan_state(Restore& from, const std::string& path, const Parameter& parameter) const {
    // A parameter that was never updated has no state. Any other has all that it needs.
    bool has_state = from.has(key("step", path));
    for (const auto& moment : algorithm_.moments)
      has_state = has_state || from.has(key(moment, path));
    std::vector<Restore::Fill> moments(algorithm_.moments.size());
    for (std::size_t i = 0; i < moments.size() && has_state; ++i) {
      const auto name = key(algorithm_.moments[i], path);
      if (i < algorithm_.always || from.has(name))
        moments[i] = from.slice(name, at::kFloat, parameter.shape, parameter.slot.begin);
    }
    Restore::Fill steps;
    if (has_state && algorithm_.counts_steps)
      steps = from.slice(key("step", path), at::kDouble, {}, 0);

    from.then([this, &slice = parameter.slice, has_state, moments, steps] {
      // Adagrad makes its state when it is constructed, and always needs it.
      if (slice.numel() == 0 || (!has_state && algorithm_.name == "Adagrad")) return;
      optimizer_.state().erase(slice.unsafeGetTensorImpl());
      if (!has_state) return;
      SliceState state{std::vector<at::Tensor>(moments.size())};
      for (std::size_t i = 0; i < moments.size(); ++i) {
        if (moments[i]) moments[i](state.moments[i] = at::empty_like(slice));
      }
      if (steps) steps(state.steps = at::empty({}, at::kDouble));
      optimizer_.state()[slice.unsafeGetTensorImpl()] = algorithm_.make(state);
    });
  }

  std::string name_;
  optim::Optimizer& optimizer_;
  NamedEngines engines_;
  Algorithm algorithm_;
};

}  // namespace

Entry optimizer_entry(const std::string& name, optim::Optimizer& optimizer,
                      const NamedEngines& engines) {
  const auto entry = std::make_shared<const OptimizerEntry>(name, optimizer, engines);
  return {.kind = "optimizer",
          .save = std::bind_front(&OptimizerEntry::save, entry),
          .restore = std::bind_front(&OptimizerEntry::restore, entry),
          .bytes = entry->expected_bytes()};
}

}  // namespace tandem::detail
