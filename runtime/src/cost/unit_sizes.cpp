#include "cost/unit_sizes.h"

#include <cstddef>
#include <initializer_list>

#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

UnitSize size_of(std::initializer_list<const Weights*> parts, const Job& job) {
  std::vector<Layout::Request> mastered;
  std::vector<Layout::Request> frozen;
  UnitSize size;
  for (const auto* part : parts) {
    for (std::size_t i = 0; i < part->counts.size(); ++i)
      mastered.push_back({part->counts[i], job.fp8 && part->in_fp8.contains(i) ? 1 : job.width});
    for (const auto count : part->stored_frozen) frozen.push_back({count, job.width});
    size.is_trained = size.is_trained || part->trained() > 0;
  }
  const Layout layout(mastered, 0, job.shard_size);
  size.elements = real(layout.length);
  size.bytes = real(layout.bytes);
  size.frozen_bytes = real(Layout(frozen, 0, job.shard_size).bytes);
  for (const auto& segment : layout.segments) {
    if (segment.width == 1) size.fp8_elements = real(segment.part) * job.shard_size;
  }
  return size;
}

}  // namespace

std::vector<UnitSize> unit_sizes(const Workload& workload, const Job& job) {
  std::vector<UnitSize> sizes;
  sizes.reserve(workload.units.size() + 1);
  for (const auto& unit : workload.units) sizes.push_back(size_of({&unit}, job));
  sizes.push_back(size_of({&workload.early_root, &workload.late_root}, job));
  return sizes;
}

double total_of(const std::vector<UnitSize>& sizes, double UnitSize::* figure) {
  double total = 0;
  for (const auto& size : sizes) total += size.*figure;
  return total;
}

}  // namespace tandem::detail::cost
