#pragma once

#include <algorithm>
#include <vector>

#include "runtime/schedule/race_checker.h"
#include "schedule/schedule.h"

// The calls that an engine makes of its schedule.
namespace tandem::test::passes {

inline void forward(detail::Schedule& schedule, const std::vector<int>& units,
                    bool training = true) {
  for (const int unit : units) {
    schedule.begin_call(unit, training);
    schedule.end_call();
  }
}

inline void backward(detail::Schedule& schedule, std::vector<int> calls, bool trains = true) {
  std::ranges::reverse(calls);
  schedule.begin_backward(calls, trains);
  for (const int unit : calls) schedule.next_gate(unit);
  schedule.end_backward();
}

// By default an offloaded unit has two chunks, which pass through the device once.
inline void step(detail::Schedule& schedule, std::vector<int> chunks = {}, int offload_passes = 1) {
  schedule.reduce_root();
  schedule.drain();
  schedule.sum_replicas();
  chunks.resize(schedule.root() + 1, 2);
  for (int pass = 0; schedule.options().offloads && pass < offload_passes; ++pass)
    schedule.update_offloaded(chunks);
  schedule.end_step();
  schedule.weights_changed();
}

// What the last of `steps` equal steps does.
inline Operations steady_step(int units, const std::vector<int>& calls, int steps = 2,
                              const detail::ScheduleOptions& options = {}) {
  detail::Schedule schedule(units, options);
  schedule.weights_changed();
  for (int i = 0; i < steps; ++i) {
    schedule.take();
    forward(schedule, calls);
    backward(schedule, calls);
    step(schedule);
  }
  return schedule.take();
}

}  // namespace tandem::test::passes
