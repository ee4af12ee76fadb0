#include "tandem/metrics.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <string>

#include "device/device.h"
#include "device/inline_collective.h"
#include "io/text.h"

namespace tandem {

Timestamp::Timestamp(World& world)
    : time_(world.state()->backend().stamp(detail::compute_stream(*world.state()))) {}

double Timestamp::seconds_since(const Timestamp& earlier) const {
  return std::chrono::duration<double>(time_() - earlier.time_()).count();
}

std::vector<double> max_over_ranks(World& world, std::vector<double> values) {
  RECORD_USER_SCOPE("tandem::max_over_ranks");
  const std::string own(reinterpret_cast<const char*>(values.data()),
                        values.size() * sizeof(double));
  const auto all = world.state()->host().all_gather("max_over_ranks", own);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].size() == all.front().size()) continue;
    throw Error("[max_over_ranks] rank 0 has ", all.front().size() / sizeof(double),
                " value(s), but rank ", rank, " has ", all[rank].size() / sizeof(double),
                "; pass equally many on all ranks");
  }
  for (const auto& bytes : all) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      double value = 0;
      std::memcpy(&value, bytes.data() + (i * sizeof(double)), sizeof(double));
      if (std::isnan(value) || value > values[i]) values[i] = value;
    }
  }
  return values;
}

double MetricSums::operator[](std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) {
    throw Error("[MetricSums] there is no sum '", name, "'; use one that was passed (",
                detail::join(names_, ", "), ")");
  }
  wait_();
  return on_host_.const_data_ptr<double>()[found - names_.begin()];
}

MetricSums sum_metrics(World& world, const NamedValues& values) {
  RECORD_USER_SCOPE("tandem::sum_metrics");
  auto& state = *world.state();
  const auto place = detail::tensor_device(state);
  const auto sums = at::zeros({std::ssize(values)}, at::dtype(at::kDouble).device(place));
  MetricSums result;
  for (const auto& [name, value] : values) {
    if (std::ranges::count(result.names_, name) > 0)
      throw Error("[sum_metrics] '", name, "' is there twice; give each value its own name");
    if (!value.defined() || value.numel() != 1 || value.is_complex())
      throw Error("[sum_metrics] '", name, "' is not one real number; sum it to one element");
    // Adding a number from the host waits for nothing, but copying it to a GPU would.
    const auto number = value.detach().reshape({});
    sums[std::ssize(result.names_)].add_(number.is_cpu() ? number : number.to(place));
    result.names_.push_back(name);
  }
  state.host().require_same("sum_metrics", {"the metrics " + detail::join(result.names_, ", ")});
  if (values.empty()) return result;

  detail::inline_collective(state, "sum_metrics", [&](detail::Communicator& communicator) {
    communicator.all_reduce(sums.data_ptr(), sums.numel(), detail::DType::kFloat64,
                            detail::Reduction::kSum);
  });
  result.on_host_ = at::empty(sums.sizes(), at::dtype(at::kDouble).pinned_memory(place.is_cuda()));
  result.on_host_.copy_(sums, /*non_blocking=*/true);
  const std::shared_ptr<detail::Event> arrival = state.backend().make_event();
  arrival->record(detail::compute_stream(state));
  result.wait_ = [arrival] { arrival->synchronize(); };
  return result;
}

}  // namespace tandem
