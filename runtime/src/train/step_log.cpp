#include "train/step_log.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <cmath>
#include <fstream>
#include <string>
#include <utility>

#include "tandem/collectives.h"

namespace tandem::detail {
namespace {

// getrusage would report the launcher's peak if that was higher.
double peak_rss_mib() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return std::stod(line.substr(6)) / 1024;
  }
  return 0;
}

}  // namespace

bool compare_ranks(World& world, train::StepMetrics& metrics, bool flag) {
  const auto place = device(world);
  double device_mib = 0;
  if (place.is_cuda()) {
    const auto stats = c10::getDeviceAllocator(place.type())->getDeviceStats(place.index());
    device_mib = static_cast<double>(stats.allocated_bytes[0].peak) / (1 << 20);
  }
  const auto peaks = max_over_ranks(world, {peak_rss_mib(), device_mib, flag ? 1.0 : 0.0});
  metrics.peak_rss_mib = peaks[0];
  if (place.is_cuda()) metrics.peak_device_mib = peaks[1];
  return peaks[2] > 0;
}

StepLog::StepLog(World& world, const Engine& engine, const train::Flags& flags, Items items,
                 Publish publish)
    : world_(world),
      engine_(engine),
      registers_buffers_(flags.register_buffers && flags.shard_size != 1 && world.size() > 1),
      peak_flops_(tandem::peak_flops(world, engine.compute_dtype())),
      items_(std::move(items)),
      publish_(std::move(publish)),
      step_start_(world) {}

// Steps follow each other without a gap, unless something between them has flushed.
void StepLog::begin_step() { step_start_ = pending_ ? pending_->end : Timestamp(world_); }

void StepLog::count_tokens(const StepTokens& tokens) {
  items_.per_step = tokens.real;
  if (!peak_flops_ || !items_.flops_per_token || tokens.real == 0) return;
  const auto [known, is_new] = flops_by_length_.try_emplace(std::llround(tokens.sample_length));
  if (is_new) known->second = items_.flops_per_token(known->first);
  items_.flops = known->second;
}

train::StepMetrics& StepLog::end_step(train::StepMetrics known, const StepStats& stats,
                                      std::function<train::Metrics()> own) {
  if (known.peak_device_mib && registers_buffers_) {  // which libtorch does not see
    const auto memory = engine_.memory();
    *known.peak_device_mib += static_cast<double>(memory.buffers + memory.root_buffers) / (1 << 20);
  }
  const Timestamp end(world_);
  flush();
  return pending_
      .emplace(Pending{std::move(known), stats, std::move(own), step_start_, end, items_.per_step,
                       items_.flops})
      .metrics;
}

void StepLog::flush() {
  auto pending = std::exchange(pending_, std::nullopt);
  if (!pending) return;
  auto& [metrics, stats, own, start, end, counted, flops] = *pending;
  metrics.loss = stats.loss();
  metrics.grad_norm = stats.grad_norm();
  metrics.skipped = stats.skipped();
  metrics.step_ms = 1000 * end.seconds_since(start);
  const bool is_fixed = counted > 0 && stats.weight() > 0;
  const double items = is_fixed ? static_cast<double>(counted) : stats.weight();
  metrics.items_per_s = 1000 * items / metrics.step_ms;
  if (peak_flops_ && flops > 0)
    metrics.mfu = metrics.items_per_s * flops / (*peak_flops_ * world_.size());
  metrics.exposed_comm_ms = 1000 * stats.exposed_communication_seconds();
  metrics.own = own();
  publish_(metrics);
}

}  // namespace tandem::detail
