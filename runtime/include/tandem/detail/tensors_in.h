#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>

namespace tandem::detail {

template <typename T>
inline constexpr bool kIsOptional = false;
template <typename T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

/// Calls `visit` on each defined tensor in `value`, through optionals, tuples, pairs and
/// containers, to any depth. Other types are opaque.
template <typename T, typename Visit>
void for_each_tensor(T& value, const Visit& visit) {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Plain, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (kIsOptional<Plain>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (std::ranges::forward_range<T>) {
    using Element = std::ranges::range_reference_t<T>;
    using PlainElement = std::remove_cvref_t<Element>;
    if constexpr (std::is_lvalue_reference_v<Element> && std::is_class_v<PlainElement> &&
                  !std::is_same_v<PlainElement, Plain>) {
      for (auto& element : value) for_each_tensor(element, visit);
    }
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    std::apply([&](auto&... elements) { (for_each_tensor(elements, visit), ...); }, value);
  }
}

}  // namespace tandem::detail
