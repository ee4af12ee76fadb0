#include "device/inline_collective.h"

#include <string>
#include <vector>

#include "device/device.h"
#include "device/stall_log.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

std::vector<std::shared_ptr<StallLog>> logs_in_training(WorldState& world) {
  std::vector<std::shared_ptr<StallLog>> logs;
  for (const auto& each : world.shared<StallLogs>().all) {
    if (auto log = each.lock(); log && log->is_training) logs.push_back(std::move(log));
  }
  return logs;
}

}  // namespace

void inline_collective(WorldState& world, std::string_view operation,
                       const std::function<void(Communicator&)>& issue, Group group) {
  if (group.among(world.size()).size == 1) return;
  if (!world.is_open())
    throw Error("[", operation, "] the World has been destroyed; it must outlive what uses it");
  auto& backend = world.backend();
  const Stream compute = compute_stream(world);
  const Stream communication = backend.communication_stream();
  const std::string name(operation);
  const auto range = backend.name_range("collective", name);
  const auto logs = logs_in_training(world);
  const bool is_traced = world.timeline().is_on();
  const auto stamp = [&](bool is_needed, Stream stream) {
    return is_needed ? backend.stamp(stream) : Stamp();
  };

  const auto wait_begin = stamp(is_traced || !logs.empty(), compute);
  const auto event = backend.make_event();
  event->record(compute);
  event->block(communication);
  const auto begin = stamp(is_traced, communication);
  issue(world.collective(operation));
  const auto end = stamp(is_traced, communication);
  event->record(communication);
  event->block(compute);
  const auto wait_end = stamp(is_traced || !logs.empty(), compute);

  for (const auto& log : logs) log->add(wait_begin, wait_end);
  if (!is_traced) return;
  world.timeline().add({"collective", name, Timeline::kCommunication, begin, end});
  world.timeline().add({"wait", "for " + name, Timeline::kCompute, wait_begin, wait_end});
}

}  // namespace tandem::detail
