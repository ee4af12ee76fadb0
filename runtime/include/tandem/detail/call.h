#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "tandem/detail/kept.h"
#include "tandem/detail/tensors_in.h"

namespace tandem::detail {

class PassDriver;
class Unit;
using Tensors = std::vector<at::Tensor>;
/// Runs a call again with these tensors in place of its inputs, and returns its output tensors.
using Rerun = std::function<Tensors(const Tensors&)>;

/// How a sharded module, a gate or a hook reaches its unit and the engine's pass driver. It keeps
/// the unit alive, but not the engine.
class UnitHandle {
 public:
  UnitHandle() = default;
  UnitHandle(std::shared_ptr<Unit> unit, std::weak_ptr<PassDriver> driver)
      : unit_(std::move(unit)), driver_(std::move(driver)) {}

  explicit operator bool() const { return unit_ != nullptr; }
  const std::shared_ptr<Unit>& unit() const { return unit_; }
  /// Throws if the engine has been destroyed.
  PassDriver& driver() const;

 private:
  std::shared_ptr<Unit> unit_;
  std::weak_ptr<PassDriver> driver_;
};

/// One call of a unit. The unit's weights are bound while it lasts.
class Call {
 public:
  Call(const UnitHandle& unit, torch::nn::Module& module, Tensors inputs);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool recomputes() const;
  /// For a call that recomputes, before it runs. `rerun` is empty if the arguments cannot be kept.
  void keep(Rerun rerun);
  /// Puts the gate in front of the outputs, and unbinds the weights.
  void finish(const std::vector<at::Tensor*>& outputs);
  /// Rethrows the current exception, nested in one that names the unit.
  [[noreturn]] void fail() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

template <typename... Arguments, typename Forward>
Rerun make_rerun(Forward forward, std::remove_reference_t<Arguments>&... arguments) {
  if constexpr ((std::is_copy_constructible_v<KeptType<Arguments>> && ...)) {
    std::tuple<KeptType<Arguments>...> copies(keep_argument(arguments)...);
    if (points_elsewhere(copies)) return {};
    return [forward, kept = std::move(copies)](const Tensors& inputs) mutable {
      auto input = inputs.begin();
      for_each_tensor(kept, [&](auto& tensor) {
        if constexpr (!std::is_const_v<std::remove_reference_t<decltype(tensor)>>) tensor = *input;
        ++input;
      });
      const auto result =
          std::apply([&](auto&... each) { return forward(pass_again<Arguments>(each)...); }, kept);
      Tensors outputs;
      for_each_tensor(result, [&](const at::Tensor& tensor) { outputs.push_back(tensor); });
      return outputs;
    };
  } else {
    return {};
  }
}

/// Runs `forward(arguments...)` as a call of `unit`.
template <typename Forward, typename... Arguments>
auto call_unit(const UnitHandle& unit, torch::nn::Module& module, const Forward& forward,
               Arguments&&... arguments) {
  if (!unit) return forward(std::forward<Arguments>(arguments)...);  // `verify`'s unsharded run
  Tensors inputs;
  (for_each_tensor(arguments, [&](const at::Tensor& tensor) { inputs.push_back(tensor); }), ...);
  Call call(unit, module, std::move(inputs));
  if (call.recomputes()) call.keep(make_rerun<Arguments...>(forward, arguments...));
  auto result = [&] {
    try {
      return forward(std::forward<Arguments>(arguments)...);
    } catch (...) {
      call.fail();
    }
  }();
  std::vector<at::Tensor*> outputs;
  for_each_tensor(result, [&](auto& tensor) {
    static_assert(!std::is_const_v<std::remove_reference_t<decltype(tensor)>>,
                  "a unit must return its tensors by value");
    outputs.push_back(&tensor);
  });
  call.finish(outputs);
  return result;
}

}  // namespace tandem::detail
