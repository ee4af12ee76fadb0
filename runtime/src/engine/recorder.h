#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "device/stall_log.h"
#include "schedule/operation.h"
#include "world_state.h"

namespace tandem::detail {

/// Times an engine's operations: always compute's waits, and all of them while a trace is on. It
/// also names them to the device's profiler.
class Recorder {
 public:
  explicit Recorder(WorldState& world);

  /// Says whether the units that are bound next run forward or backward.
  void set_backward(bool backward) { backward_ = backward; }
  /// Waits during an evaluation do not count as the step's stalls.
  void set_evaluating(bool evaluating) { evaluating_ = evaluating; }
  /// Says whether collectives that others issue, such as a layer's all-to-all, stall this step.
  void set_training(bool training) { log_->is_training = training; }
  /// Precedes each operation, on its stream, and `end` follows it. `name` is its unit's.
  void before(const Operation& operation, const std::string& name, Stream stream);
  void end(Stream stream);
  /// Runs `work`, which may run operations, as a span of the compute lane. A "wait" is a stall.
  void enclose(const char* kind, const std::string& name, const std::function<void()>& work,
               const std::function<Stream()>& stream);

  /// Returns the stalls since the last call.
  Stalls end_step(Stream stream);

 private:
  struct Open {
    Timeline::Span span;
    std::shared_ptr<void> range;
    bool is_stall;
  };

  Open open(const char* kind, const std::string& name, int lane, Stream stream,
            bool is_stall = false);
  void before_wait(Signal signal, Stream stream);
  void close(std::optional<Open>& slot, Stream stream);

  WorldState& world_;
  bool backward_ = false;
  bool evaluating_ = false;
  std::optional<Open> unit_;
  std::optional<Open> inner_;
  std::shared_ptr<StallLog> log_ = std::make_shared<StallLog>();
};

}  // namespace tandem::detail
