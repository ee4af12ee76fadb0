#include "cost/unit_sizes.h"

#include <cstddef>
#include <initializer_list>

#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

ArraySize array_size(const std::vector<Layout::Request>& requests, const Job& job) {
  const Layout layout(requests, 0, job.shard_size);
  ArraySize size{.elements = real(layout.length), .bytes = real(layout.bytes)};
  for (const auto& segment : layout.segments) {
    if (segment.width == 1) size.fp8_elements = real(segment.part) * job.shard_size;
  }
  return size;
}

UnitSize size_of(std::initializer_list<const Weights*> parts, const Job& job) {
  std::vector<Layout::Request> mastered;
  std::vector<Layout::Request> frozen;
  const auto request = [&](auto& requests, const auto& counts, const auto& in_fp8) {
    for (std::size_t i = 0; i < counts.size(); ++i)
      requests.push_back({counts[i], job.fp8 && in_fp8.contains(i) ? 1 : job.width});
  };
  bool is_trained = false;
  for (const auto* part : parts) {
    request(mastered, part->counts, part->in_fp8);
    request(frozen, part->stored_frozen, part->frozen_in_fp8);
    is_trained = is_trained || part->trained() > 0;
  }
  return {array_size(mastered, job), array_size(frozen, job), is_trained};
}

}  // namespace

std::vector<UnitSize> unit_sizes(const Workload& workload, const Job& job) {
  std::vector<UnitSize> sizes;
  sizes.reserve(workload.units.size() + 1);
  for (const auto& unit : workload.units) sizes.push_back(size_of({&unit}, job));
  sizes.push_back(size_of({&workload.early_root, &workload.late_root}, job));
  return sizes;
}

double total_of(const std::vector<UnitSize>& sizes, double ArraySize::* figure) {
  double total = 0;
  for (const auto& size : sizes) total += size.mastered.*figure;
  return total;
}

}  // namespace tandem::detail::cost
