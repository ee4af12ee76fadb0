#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "tandem/detail/tensors_in.h"

namespace tandem::detail {

class Unit;
using Tensors = std::vector<at::Tensor>;
/// Runs a call again with these tensors in place of its inputs, and returns its output tensors.
using Rerun = std::function<Tensors(const Tensors&)>;

/// One call of a unit. The unit's weights are bound while it lasts.
class Call {
 public:
  Call(const std::shared_ptr<Unit>& unit, torch::nn::Module& module, Tensors inputs);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool recomputes() const;
  /// For a call that recomputes, before it runs. An empty `rerun` is refused.
  void keep(Rerun rerun);
  /// Puts the gate in front of the outputs, and unbinds.
  void finish(const std::vector<at::Tensor*>& outputs);
  /// Rethrows the current exception, nested in one that names the unit.
  [[noreturn]] void fail() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// How a recomputed call keeps an argument: by value, with views turned into what they show.
template <typename T>
struct Kept {
  using Type = T;
};
template <typename T>
struct Kept<c10::ArrayRef<T>> {
  using Type = std::vector<T>;
};
template <typename T, std::size_t Extent>
struct Kept<std::span<T, Extent>> {
  using Type = std::vector<std::remove_const_t<T>>;
};
template <>
struct Kept<std::string_view> {
  using Type = std::string;
};
template <typename T>
using KeptType = typename Kept<std::decay_t<T>>::Type;

template <typename T>
KeptType<T> keep_argument(T& argument) {
  if constexpr (std::is_same_v<KeptType<T>, std::decay_t<T>>) {
    return argument;
  } else {
    return KeptType<T>(argument.begin(), argument.end());
  }
}

/// The kept argument as the type and value category that the first call had.
template <typename Argument>
decltype(auto) pass_again(KeptType<Argument>& kept) {
  if constexpr (!std::is_same_v<KeptType<Argument>, std::decay_t<Argument>>) {
    return std::decay_t<Argument>(kept);
  } else if constexpr (std::is_lvalue_reference_v<Argument>) {
    return (kept);
  } else {
    return std::move(kept);
  }
}

/// Whether an argument leads to state that a second run would change again, or might not find.
template <typename T>
bool points_elsewhere(const T& argument) {
  if constexpr (std::is_pointer_v<T>) {
    return argument != nullptr;
  } else {
    return !std::is_same_v<std::unwrap_reference_t<T>, T>;
  }
}

template <typename... Arguments, typename Forward>
Rerun make_rerun(Forward forward, std::remove_reference_t<Arguments>&... arguments) {
  if constexpr ((std::is_copy_constructible_v<KeptType<Arguments>> && ...)) {
    if ((points_elsewhere(arguments) || ...)) return {};
    return [forward, kept = std::tuple<KeptType<Arguments>...>(keep_argument(arguments)...)](
               const Tensors& inputs) mutable {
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
auto call_unit(const std::shared_ptr<Unit>& unit, torch::nn::Module& module, const Forward& forward,
               Arguments&&... arguments) {
  if (!unit) return forward(std::forward<Arguments>(arguments)...);  // the plain run of `verify`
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
