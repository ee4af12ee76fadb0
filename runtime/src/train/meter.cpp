#include "tandem/train/meter.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "tandem/collectives.h"
#include "tandem/metrics.h"

namespace tandem::train {
namespace {

void add_number(const std::string& key, const at::Tensor& total, const at::Tensor& number) {
  if (!number.defined() || number.numel() != 1 || number.is_complex())
    throw Error("[Meter] '", key, "' is not one real number; sum it to one element");
  const auto plain = number.detach().reshape({});
  total.add_(plain.is_cpu() ? plain : plain.to(total.device()));
}

std::string weight_name(const std::string& key) { return "the weight of " + key; }

}  // namespace

void Meter::add_mean(const std::string& key, const at::Tensor& sum, const at::Tensor& weight) {
  add(key, sum, &weight);
}

void Meter::add_count(const std::string& key, const at::Tensor& count) { add(key, count, nullptr); }

void Meter::add(const std::string& key, const at::Tensor& sum, const at::Tensor* weight) {
  auto total = std::ranges::find(totals_, key, &Total::key);
  if (total == totals_.end()) {
    const auto zero = [&] { return at::zeros({}, at::dtype(at::kDouble).device(device(world_))); };
    total = totals_.insert(total, Total{key, zero(), weight != nullptr ? zero() : at::Tensor()});
  }
  if (total->weight.defined() != (weight != nullptr))
    throw Error("[Meter] '", key, "' is used for both a mean and a count; give each its own key");
  add_number(key, total->sum, sum);
  if (weight != nullptr) add_number(key, total->weight, *weight);
}

std::function<Metrics()> Meter::take() {
  if (totals_.empty()) return [] { return Metrics(); };
  NamedValues values;
  std::vector<std::pair<std::string, bool>> keys;
  for (const auto& total : std::exchange(totals_, {})) {
    keys.emplace_back(total.key, total.weight.defined());
    values.emplace_back(total.key, total.sum);
    if (total.weight.defined()) values.emplace_back(weight_name(total.key), total.weight);
  }
  return [keys, sums = sum_metrics(world_, values)] {
    Metrics metrics;
    for (const auto& [key, is_mean] : keys) {
      const double sum = sums[key];
      if (is_mean || !std::isfinite(sum)) {
        metrics.emplace_back(key, is_mean ? sum / sums[weight_name(key)] : sum);
      } else {
        metrics.emplace_back(key, static_cast<std::int64_t>(std::llround(sum)));
      }
    }
    return metrics;
  };
}

}  // namespace tandem::train
