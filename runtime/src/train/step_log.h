#pragma once

#include <functional>
#include <map>
#include <optional>

#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/metrics.h"
#include "tandem/train/flags.h"
#include "tandem/train/report.h"

namespace tandem::detail {

/// Fills in the peaks of memory, and says whether any rank has set `flag`, in one exchange between
/// the hosts. All ranks call it.
bool compare_ranks(World& world, train::StepMetrics& metrics, bool flag);

/// Times steps and completes their metrics. It keeps a step pending until the next is queued, so
/// that a GPU always has work.
class StepLog {
 public:
  using Publish = std::function<void(const train::StepMetrics&)>;
  /// What the throughput counts.
  struct Items {
    /// 0 if the step's weight says how many there were.
    std::int64_t per_step = 0;
    double flops = 0;
    /// If set, it replaces `flops` in the steps that have `count_tokens`.
    std::function<double(std::int64_t length)> flops_per_token;
  };

  StepLog(World& world, const Engine& engine, const train::Flags& flags, Items items,
          Publish publish);

  void begin_step();
  /// Makes these the items of the step under way, in place of `Items::per_step`.
  void count_tokens(const StepTokens& tokens);
  /// Publishes the step before, and makes this one pending. `known` has what the host knows without
  /// waiting, and `own` gives the program's metrics later. Local.
  train::StepMetrics& end_step(train::StepMetrics known, const StepStats& stats,
                               std::function<train::Metrics()> own);
  /// Waits for the pending step, if there is one, and publishes it. Local.
  void flush();

 private:
  struct Pending {
    train::StepMetrics metrics;
    StepStats stats;
    std::function<train::Metrics()> own;
    Timestamp start;
    Timestamp end;
    std::int64_t items;
    double flops;
  };

  World& world_;
  const Engine& engine_;
  bool registers_buffers_;
  /// Of one rank, if it is known.
  std::optional<double> peak_flops_;
  Items items_;
  std::map<std::int64_t, double> flops_by_length_;
  Publish publish_;
  Timestamp step_start_;
  std::optional<Pending> pending_;
};

}  // namespace tandem::detail
