#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>

namespace tandem::test {

/// How often `action` calls each of libtorch's operations that compute, on this thread. Views,
/// allocations and what such an operation calls itself are left out.
inline std::map<std::string, int> libtorch_calls(const std::function<void()>& action) {
  static std::map<std::string, int> counts;
  static int depth = 0;
  const auto enter = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string name = call.name();
    const auto schema = call.operator_schema();
    const auto is_view = [](const c10::Argument& result) {
      return result.alias_info() != nullptr && !result.alias_info()->isWrite();
    };
    const auto makes_no_values = [&](const char* prefix) { return name.starts_with(prefix); };
    if (!schema || std::ranges::any_of(schema->returns(), is_view) ||
        std::ranges::any_of(
            std::array{"aten::empty", "aten::_unsafe_view", "aten::type_as", "aten::scalar_tensor"},
            makes_no_values)) {
      return nullptr;
    }
    if (depth++ == 0) ++counts[name];
    struct Counted : at::ObserverContext {};
    return std::make_unique<Counted>();
  };
  const auto leave = [](const at::RecordFunction&, at::ObserverContext* counted) {
    if (counted != nullptr) --depth;
  };
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  counts.clear();
  action();
  return counts;
}

}  // namespace tandem::test
