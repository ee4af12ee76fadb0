#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <memory>
#include <type_traits>
#include <utility>
#include <variant>

#include "tandem/detail/call.h"

namespace tandem {
namespace detail {

/// What every sharded module has, whatever its type.
struct UnitModule {
  virtual ~UnitModule() = default;
  UnitHandle tandem_unit;
};

/// `Impl`, with a way to run its `forward` through the engine.
template <typename Impl>
class Intercepted : public Impl, public UnitModule {
 public:
  explicit Intercepted(Impl&& module) : Impl(std::move(module)) {}

 protected:
  template <typename... Arguments>
  auto forward_as_unit(Arguments&&... arguments) {
    // A recomputed call keeps this function, and with it the module.
    auto plain_forward = [this, kept_module = this->shared_from_this()](auto&&... each) {
      if constexpr (std::is_void_v<decltype(this->Impl::forward(
                        std::forward<decltype(each)>(each)...))>) {
        this->Impl::forward(std::forward<decltype(each)>(each)...);
        return std::monostate();
      } else {
        return this->Impl::forward(std::forward<decltype(each)>(each)...);
      }
    };
    return call_unit(tandem_unit, *this, plain_forward, std::forward<Arguments>(arguments)...);
  }
};

template <typename Result, typename Class, typename... Parameters>
auto signature_of(Result (Class::*)(Parameters...)) -> Result (*)(Parameters...);
template <typename Result, typename Class, typename... Parameters>
auto signature_of(Result (Class::*)(Parameters...) const) -> Result (*)(Parameters...);

template <typename Impl>
struct ForwardSignature {
  using Type = void;  // overloaded, or a template
};
template <typename Impl>
  requires requires { signature_of(&Impl::forward); }
struct ForwardSignature<Impl> {
  using Type = decltype(signature_of(&Impl::forward));
};

/// The type that containers see. `Sequential` needs `forward` to have one exact signature.
template <typename Impl, typename Signature = typename ForwardSignature<Impl>::Type>
class ShardedImpl : public Intercepted<Impl> {
 public:
  using Intercepted<Impl>::Intercepted;
  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return this->forward_as_unit(std::forward<Arguments>(arguments)...);
  }
};

template <typename Impl, typename Result, typename... Parameters>
class ShardedImpl<Impl, Result (*)(Parameters...)> : public Intercepted<Impl> {
 public:
  using Intercepted<Impl>::Intercepted;
  // NOLINTNEXTLINE(modernize-use-override): it overrides only if Impl's is virtual
  std::decay_t<Result> forward(Parameters... parameters) {
    return static_cast<std::decay_t<Result>>(
        this->forward_as_unit(std::forward<Parameters>(parameters)...));
  }
};

/// The type that callers see. An exact signature would lose `forward`'s default arguments.
template <typename Impl>
class CallableImpl final : public ShardedImpl<Impl> {
 public:
  using ShardedImpl<Impl>::ShardedImpl;
  using ShardedImpl<Impl>::forward;
  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    return this->forward_as_unit(std::forward<Arguments>(arguments)...);
  }
};

template <typename M>
struct ImplOf {
  using Type = M;
};
template <typename M>
  requires requires { typename M::ContainedType; }
struct ImplOf<M> {
  using Type = typename M::ContainedType;
};

}  // namespace detail

/// A module whose weights are sharded; `Engine::shard` makes one. It is used like `M`: registered,
/// put in a `Sequential` or `ModuleList`, and called.
///
/// All ranks make the same calls. Arguments may have any type. Tensors are returned alone or in
/// tuples, containers and optionals. Its weights can be used only inside `forward`.
template <typename M>
class Sharded
    : public torch::nn::ModuleHolder<detail::ShardedImpl<typename detail::ImplOf<M>::Type>> {
  using Callable = detail::CallableImpl<typename detail::ImplOf<M>::Type>;
  using Holder = torch::nn::ModuleHolder<detail::ShardedImpl<typename detail::ImplOf<M>::Type>>;

 public:
  /// An empty holder, to be assigned to.
  Sharded(std::nullptr_t = nullptr) : Holder(nullptr) {}  // NOLINT(google-explicit-constructor)
  /// From what `register_module` returns.
  // NOLINTNEXTLINE(google-explicit-constructor)
  Sharded(std::shared_ptr<typename Holder::ContainedType> module) : Holder(std::move(module)) {}

  Callable* operator->() const { return static_cast<Callable*>(this->ptr().get()); }
  Callable& operator*() const { return *operator->(); }

  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return operator->()->forward(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace tandem
