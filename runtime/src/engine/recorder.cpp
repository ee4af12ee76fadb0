#include "engine/recorder.h"

#include <string_view>

namespace tandem::detail {
namespace {

using Kind = Operation::Kind;

constexpr std::string_view kWait = "wait";
// An engine that only evaluates never ends a step.
constexpr std::size_t kMostStalls = 1 << 16;

}  // namespace

Recorder::Open Recorder::open(const char* kind, const std::string& name, int lane, Stream stream) {
  const bool is_timed = kind == kWait || world_.timeline().is_on();
  return {{kind, name, lane, is_timed ? world_.backend().stamp(stream) : Stamp()},
          world_.backend().name_range(kind, name)};
}

void Recorder::close(std::optional<Open>& slot, Stream stream) {
  auto ended = std::exchange(slot, std::nullopt);
  if (!ended || !ended->span.begin) return;
  auto& span = ended->span;
  span.end = world_.backend().stamp(stream);
  if (span.kind == kWait && !evaluating_) {
    if (stalls_.size() == kMostStalls) stalls_.clear();
    stalls_.emplace_back(span.begin, span.end);
  }
  world_.timeline().add(std::move(span));
}

void Recorder::before(const Operation& operation, const std::string& name, Stream stream) {
  const int lane = static_cast<int>(operation.lane);
  const int buffer = operation.buffer;
  switch (operation.kind) {
    case Kind::kBind:
      if (buffer == kRootBuffer) break;  // it stays bound
      unit_.emplace(open(backward_ ? "backward" : "forward", name, lane, stream))
          .span.weight_buffer = buffer;
      break;
    case Kind::kUnbind: close(unit_, stream); break;
    case Kind::kOpen:
      if (unit_) unit_->span.gradient_buffer = buffer;
      break;
    case Kind::kGather:
      inner_.emplace(open("gather", name, lane, stream)).span.weight_buffer = buffer;
      break;
    case Kind::kReduce:
    case Kind::kReduceToShard:
      inner_.emplace(open("reduce", name, lane, stream)).span.gradient_buffer = buffer;
      break;
    case Kind::kSumReplicas: inner_ = open("reduce", name + " across groups", lane, stream); break;
    case Kind::kWait:
      if (operation.lane == Lane::kCompute)
        begin("wait", operation.signal == Signal::kReady ? "for a gather" : "for a reduction",
              stream);
      break;
    default: break;
  }
}

void Recorder::begin(const char* kind, const std::string& name, Stream stream) {
  inner_ = open(kind, name, Timeline::kCompute, stream);
}

void Recorder::end(Stream stream) { close(inner_, stream); }

Stalls Recorder::end_step(Stream stream) {
  if (world_.timeline().is_on()) world_.timeline().end_step(world_.backend().stamp(stream));
  return std::exchange(stalls_, {});
}

}  // namespace tandem::detail
