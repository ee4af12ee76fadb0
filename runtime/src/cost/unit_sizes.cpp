#include "cost/unit_sizes.h"

#include <cstddef>
#include <initializer_list>

namespace tandem::detail::cost {
namespace {

using Requests = std::vector<Layout::Request>;

void add_requests(Requests& requests, const std::vector<std::int64_t>& counts,
                  const std::set<std::size_t>& in_fp8, const std::set<std::size_t>& experts,
                  const Job& job) {
  for (std::size_t i = 0; i < counts.size(); ++i)
    requests.push_back(
        {counts[i], job.fp8 && in_fp8.contains(i) ? 1 : job.width, experts.contains(i)});
}

ArraySize array_size(const Requests& requests, const Job& job) {
  const Layout layout(requests, 0, job.shard_size, job.expert_size);
  ArraySize size{.elements = real(layout.length),
                 .bytes = real(layout.bytes),
                 .part = real(layout.shard_length),
                 .part_bytes = real(layout.shard_bytes),
                 .local_elements = real(layout.length - layout.sent_length),
                 .local_bytes = real(layout.bytes - layout.sent_bytes)};
  for (const auto& segment : layout.segments) {
    const double elements = real(segment.part) * segment.ranks;
    if (segment.width == 1) size.fp8_elements = elements;
    if (!segment.experts) continue;
    size.expert_elements += elements;
    size.expert_bytes += elements * segment.width;
  }
  return size;
}

UnitSize size_of(std::initializer_list<const Weights*> parts, const Job& job) {
  Requests mastered;
  Requests frozen;
  bool is_trained = false;
  for (const auto* part : parts) {
    add_requests(mastered, part->counts, part->in_fp8, part->experts, job);
    add_requests(frozen, part->stored_frozen, part->frozen_in_fp8, part->frozen_experts, job);
    is_trained = is_trained || part->trained() > 0;
  }
  return {array_size(mastered, job), array_size(frozen, job), is_trained};
}

}  // namespace

Layout layout_of(const Weights& unit, const Job& job) {
  Requests requests;
  add_requests(requests, unit.counts, unit.in_fp8, unit.experts, job);
  return {requests, 0, job.shard_size, job.expert_size};
}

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
