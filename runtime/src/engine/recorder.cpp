#include "engine/recorder.h"

#include <string_view>
#include <utility>
#include <vector>

namespace tandem::detail {
namespace {

using Kind = Operation::Kind;

static_assert(static_cast<int>(Lane::kCompute) == Timeline::kCompute &&
              static_cast<int>(Lane::kCommunication) == Timeline::kCommunication &&
              static_cast<int>(Lane::kUpload) == Timeline::kUpload &&
              static_cast<int>(Lane::kDownload) == Timeline::kDownload);

constexpr const char* kWait = "wait";

}  // namespace

Recorder::Recorder(WorldState& world) : world_(world) {
  auto& logs = world.shared<StallLogs>().all;
  std::erase_if(logs, [](const auto& log) { return log.expired(); });
  logs.emplace_back(log_);
}

Recorder::Open Recorder::open(const char* kind, const std::string& name, int lane, Stream stream,
                              bool is_stall) {
  const bool is_timed = is_stall || world_.timeline().is_on();
  return {{kind, name, lane, is_timed ? world_.backend().stamp(stream) : Stamp()},
          world_.backend().name_range(kind, name),
          is_stall};
}

void Recorder::close(std::optional<Open>& slot, Stream stream) {
  auto ended = std::exchange(slot, std::nullopt);
  if (!ended || !ended->span.begin) return;
  auto& span = ended->span;
  span.end = world_.backend().stamp(stream);
  if (ended->is_stall && !evaluating_) log_->add(span.begin, span.end);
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
    case Kind::kUpload:
      inner_.emplace(open("upload", name, lane, stream)).span.offload_buffer = buffer;
      break;
    case Kind::kUpdateChunk:
      inner_.emplace(open("chunk", name, lane, stream)).span.offload_buffer = buffer;
      break;
    case Kind::kDownload:
      inner_.emplace(open("download", name, lane, stream)).span.offload_buffer = buffer;
      break;
    case Kind::kRefresh: inner_ = open("refresh", name, lane, stream); break;
    case Kind::kFindMaxima: inner_ = open("refresh", "the FP8 scales", lane, stream); break;
    case Kind::kShareMaxima: inner_ = open("reduce", "the FP8 scales", lane, stream); break;
    case Kind::kQuantize: inner_ = open("refresh", "the FP8 weights", lane, stream); break;
    case Kind::kWait:
      if (operation.lane == Lane::kCompute) before_wait(operation.signal, stream);
      break;
    default: break;
  }
}

void Recorder::before_wait(Signal signal, Stream stream) {
  if (signal == Signal::kUploaded) {
    inner_ = open(kWait, "for an upload", Timeline::kCompute, stream);
    return;
  }
  inner_ = open(kWait, signal == Signal::kReady ? "for a gather" : "for a reduction",
                Timeline::kCompute, stream, /*is_stall=*/true);
}

void Recorder::enclose(const char* kind, const std::string& name, const std::function<void()>& work,
                       const std::function<Stream()>& stream) {
  std::optional span =
      open(kind, name, Timeline::kCompute, stream(), std::string_view(kind) == kWait);
  work();
  close(span, stream());
}

void Recorder::end(Stream stream) { close(inner_, stream); }

Stalls Recorder::end_step(Stream stream) {
  if (world_.timeline().is_on()) world_.timeline().end_step(world_.backend().stamp(stream));
  log_->is_training = false;
  return std::exchange(log_->stalls, {});
}

}  // namespace tandem::detail
