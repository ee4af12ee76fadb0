#include "tandem/trace.h"

#include <array>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/folder.h"
#include "failure.h"
#include "io/json.h"
#include "io/output_file.h"
#include "world_state.h"

namespace tandem {
namespace detail {
namespace {

constexpr std::string_view kStart = R"({"displayTimeUnit":"ms","traceEvents":[)";

std::string line_of(const Json& event) { return ",\n" + dump_json(event); }

std::string lane_name(int lane) {
  if (lane >= Timeline::kLoader) return concat("loader ", lane - Timeline::kLoader);
  constexpr std::array kNames = {"compute", "communication", "upload", "download"};
  return kNames.at(lane);
}

void write_events(const std::filesystem::path& path, const std::vector<std::string>& ranks) {
  Trace::check_path(path);
  make_folder(std::filesystem::absolute(path).parent_path());
  OutputFile file(path);
  file.append(kStart);
  for (const auto& events : ranks)
    file.append(std::string_view(events).substr(&events == ranks.data() ? 1 : 0));
  file.append("\n]}\n");
  file.finish();
}

}  // namespace

struct TraceState {
  /// This rank's events as JSON, each after a comma. The first call stops the recording.
  const std::string& events() {
    if (text) return *text;
    const int rank = world->rank();
    const auto naming = [&](const char* what, int lane, const std::string& name) {
      return line_of(
          {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", {{"name", name}}}});
    };
    auto& all = text.emplace(naming("process_name", 0, concat("rank ", rank)));
    std::set<int> lanes;
    for (const auto& span : world->timeline().stop()) {
      if (lanes.insert(span.lane).second)
        all += naming("thread_name", span.lane, lane_name(span.lane));
      Json arguments = Json::object();
      if (span.weight_buffer >= 0) arguments["weight_buffer"] = span.weight_buffer;
      if (span.gradient_buffer >= 0) arguments["gradient_buffer"] = span.gradient_buffer;
      if (span.offload_buffer >= 0) arguments["offload_buffer"] = span.offload_buffer;
      const auto begin = microseconds(span.begin);
      all += line_of({{"ph", "X"},
                      {"pid", rank},
                      {"tid", span.lane},
                      {"cat", span.kind},
                      {"name", span.name},
                      {"ts", begin},
                      {"dur", std::max<std::int64_t>(microseconds(span.end) - begin, 0)},
                      {"args", arguments}});
    }
    return all;
  }
  std::int64_t microseconds(const Stamp& stamp) const {
    return std::max<std::int64_t>(
        std::chrono::duration_cast<std::chrono::microseconds>(stamp() - start).count(), 0);
  }

  std::shared_ptr<WorldState> world;
  Clock::time_point start;
  std::optional<std::string> text;
};

}  // namespace detail

Trace::Trace(World& world) {
  // Hosts' clocks differ, so each rank counts from the moment at which all have met.
  world.state()->host().agree("Trace");
  state_ =
      std::make_unique<detail::TraceState>(detail::TraceState{world.state(), detail::Clock::now()});
  world.state()->timeline().start();
}

Trace::~Trace() {
  if (!state_->text) state_->world->timeline().stop();
}

void Trace::check_path(const std::filesystem::path& path) {
  detail::check_outside_checkpoints(path);
  detail::check_replaceable(path, "trace", detail::kStart);
}

void Trace::write(const std::filesystem::path& path) {
  auto& world = *state_->world;
  const auto channel = world.host().open_side_channel("Trace::write");
  const auto& events = state_->events();
  std::string failure;
  world.host().wait_in("Trace::write", [&] {
    failure = channel->consult(events, [&](const std::vector<std::string>& ranks) -> std::string {
      try {
        const auto paused = world.pause_timeout();
        detail::write_events(path, ranks);
        return "";
      } catch (...) {
        return detail::cause_of(std::current_exception());
      }
    });
    channel->close();
  });
  if (!failure.empty()) throw Error("[Trace] ", failure);
}

void Trace::write_own(const std::filesystem::path& path) {
  detail::write_events(path, {state_->events()});
}

}  // namespace tandem
