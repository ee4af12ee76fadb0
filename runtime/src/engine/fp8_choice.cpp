#include "engine/fp8_choice.h"

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <utility>

#include "schedule/fp8_rule.h"

namespace tandem::detail {
namespace {

bool is_marked(const Parameter& parameter) {
  return parameter.fp8_mark && parameter.dtype == at::kBFloat16 && parameter.tensor.dim() == 2;
}

void choose_for_group(std::span<Parameter> group, std::int64_t min_width, Fp8Layers& layers) {
  const auto inputs = group.front().tensor.size(1);
  std::vector<std::int64_t> outputs;
  // A matrix that was given another shape since it was marked cannot be joined.
  for (const auto& each : group)
    outputs.push_back(each.tensor.size(1) == inputs ? each.tensor.size(0) : 0);
  switch (fp8_fit(outputs, inputs, min_width)) {
    case Fp8Fit::kTooSmall: layers.too_small += std::ssize(group); return;
    case Fp8Fit::kMisshapen: layers.misshapen += std::ssize(group); return;
    case Fp8Fit::kFits: layers.in_fp8 += std::ssize(group); break;
  }
  for (auto& each : group) each.in_fp8 = true;
}

}  // namespace

void choose_fp8(std::vector<Parameter>& parameters, std::int64_t min_width, Fp8Layers& layers) {
  // The groups' numbers may differ between ranks, so they must not decide the order.
  std::map<std::uint64_t, std::size_t> first_seen;
  for (const auto& parameter : parameters) {
    if (is_marked(parameter)) first_seen.emplace(parameter.fp8_mark.group, first_seen.size());
  }
  const auto marked = std::ranges::stable_partition(parameters, std::not_fn(is_marked));
  std::ranges::stable_sort(marked, {}, [&](const Parameter& each) {
    return std::pair(first_seen.at(each.fp8_mark.group), each.fp8_mark.position);
  });
  for (auto begin = marked.begin(); begin != marked.end();) {
    const auto end = std::find_if(begin, marked.end(), [&](const Parameter& each) {
      return each.fp8_mark.group != begin->fp8_mark.group;
    });
    choose_for_group({begin, end}, min_width, layers);
    begin = end;
  }
}

}  // namespace tandem::detail
