#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/OptionalArrayRef.h>

#include <algorithm>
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

/// How a recomputed call keeps an argument: by value, and a view as a copy of its elements.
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
    return static_cast<KeptType<Argument>&>(kept);  // NOLINT(readability-redundant-casting)
  } else {
    return std::move(kept);
  }
}

template <typename T>
inline constexpr bool kIsHandle = std::is_pointer_v<T>;
template <typename T>
inline constexpr bool kIsHandle<std::shared_ptr<T>> = !std::is_const_v<T>;

/// Whether `value` is or holds a pointer, reference or view. A second run could then change its
/// target again, or find it gone.
template <typename T>
bool points_elsewhere(const T& value) {
  if constexpr (kIsHandle<T>) {
    return value != nullptr;
  } else if constexpr (std::is_same_v<T, at::Generator> ||
                       std::is_same_v<T, at::OptionalIntArrayRef> ||
                       !std::is_same_v<std::unwrap_reference_t<T>, T> ||
                       !std::is_same_v<typename Kept<T>::Type, T>) {
    return true;
  } else if constexpr (kIsOptional<T>) {
    return value && points_elsewhere(*value);
  } else if constexpr (std::ranges::forward_range<const T>) {
    using Element = std::ranges::range_value_t<const T>;
    if constexpr (std::is_same_v<Element, T>) {
      return false;
    } else {
      return std::ranges::any_of(value,
                                 [](const Element& element) { return points_elsewhere(element); });
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      return ((std::is_reference_v<std::tuple_element_t<Index, T>> ||
               points_elsewhere(std::get<Index>(value))) ||
              ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}

}  // namespace tandem::detail
