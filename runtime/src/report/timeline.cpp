#include "report/timeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "io/file.h"
#include "io/json.h"
#include "report/text.h"
#include "tandem/error.h"

namespace tandem::detail::report {
namespace {

constexpr std::uintmax_t kMostMib = 32;
constexpr std::array kKinds = {"forward",  "backward", "update",    "chunk",      "refresh",
                               "wait",     "gather",   "reduce",    "collective", "upload",
                               "download", "load",     "data-wait", "step"};

struct Span {
  double end() const { return start + length; }

  std::string name;
  std::string kind;
  /// In milliseconds.
  double start = 0;
  double length = 0;
};

enum class RowGroup : std::uint8_t { kStream, kWeights, kGradients, kOffload };

struct Row {
  std::string name;
  std::vector<Span> spans;
};

struct StepTimeline {
  std::map<std::pair<RowGroup, std::int64_t>, Row> rows;
  double start = HUGE_VAL;
  double end = -HUGE_VAL;
};

// For a trace that does not name its threads.
std::string default_stream_name(std::int64_t thread) {
  if (thread > 1) return concat("loader ", thread - 2);
  return thread == 0 ? "compute" : "communication";
}

void name_streams(StepTimeline& timeline, std::int64_t rank, const Json& events) {
  for (const auto& event : events) {
    if (event.value("ph", "") != "M" || event.value("name", "") != "thread_name" ||
        event.value("pid", std::int64_t{0}) != rank) {
      continue;
    }
    const auto row = timeline.rows.find({RowGroup::kStream, event.value("tid", std::int64_t{0})});
    if (row != timeline.rows.end())
      row->second.name = event.at("args").at("name").get<std::string>();
  }
}

void add_span(StepTimeline& timeline, const Json& event) {
  const Span span{event.value("name", ""), event.value("cat", ""),
                  event.at("ts").get<double>() / 1000, event.at("dur").get<double>() / 1000};
  if (span.length < 0 || std::abs(span.start) + span.length > 1e15)
    throw Error("an event starts at ", span.start, " ms and lasts ", span.length);
  timeline.start = std::min(timeline.start, span.start);
  timeline.end = std::max(timeline.end, span.end());

  const auto thread = event.value("tid", std::int64_t{0});
  auto& stream = timeline.rows[{RowGroup::kStream, thread}];
  stream.name = default_stream_name(thread);
  stream.spans.push_back(span);

  const auto arguments = event.find("args");
  // A wait holds no buffer, and would hide the transfer that does.
  if (arguments == event.end() || span.kind == "wait") return;
  const auto add_to_buffer = [&](RowGroup group, const char* key, const char* content) {
    if (!arguments->contains(key)) return;
    const auto buffer = arguments->at(key).get<std::int64_t>();
    auto& row = timeline.rows[{group, buffer}];
    row.name = buffer == 0 && group != RowGroup::kOffload ? concat("root ", content)
                                                          : concat(content, " ", buffer);
    row.spans.push_back(span);
  };
  add_to_buffer(RowGroup::kWeights, "weight_buffer", "weights");
  add_to_buffer(RowGroup::kGradients, "gradient_buffer", "gradients");
  add_to_buffer(RowGroup::kOffload, "offload_buffer", "offload");
}

// A unit's backward begins with the wait for its gradient buffer, which is neither work nor a use
// of that buffer.
void start_backward_after_waits(StepTimeline& timeline) {
  std::map<double, double> ends_of_waits;
  for (const auto& [place, row] : timeline.rows) {
    for (const auto& span : row.spans) {
      if (span.kind == "wait" && span.name == "for a reduction")
        ends_of_waits[span.start] = span.end();
    }
  }
  for (auto& [place, row] : timeline.rows) {
    for (auto& span : row.spans) {
      const auto wait = ends_of_waits.lower_bound(span.start);
      if (span.kind != "backward" || wait == ends_of_waits.end() || wait->second >= span.end())
        continue;
      span.length = span.end() - wait->second;
      span.start = wait->second;
    }
  }
}

StepTimeline read_timeline(const std::filesystem::path& path) try {
  if (!std::filesystem::is_regular_file(path)) throw Error("it is not a regular file");
  if (std::filesystem::file_size(path) > kMostMib << 20)
    throw Error("it is over ", kMostMib, " MiB; open it in Perfetto");
  const Json trace = parse_json(read_file(path, kMostMib));
  const auto& events = trace.at("traceEvents");
  const auto step = std::ranges::find_if(
      events, [](const Json& event) { return event.value("cat", "") == "step"; });
  const double end = step != events.end()
                         ? step->at("ts").get<double>() + step->at("dur").get<double>()
                         : HUGE_VAL;
  std::map<std::int64_t, StepTimeline> by_rank;
  for (const auto& event : events) {
    if (event.value("ph", "") == "X" && event.at("ts").get<double>() < end)
      add_span(by_rank[event.value("pid", std::int64_t{0})], event);
  }
  if (by_rank.empty() || by_rank.begin()->second.end - by_rank.begin()->second.start < 1e-6)
    throw Error("nothing in it takes time");
  auto& [rank, timeline] = *by_rank.begin();
  name_streams(timeline, rank, events);
  start_backward_after_waits(timeline);
  return std::move(timeline);
} catch (const std::exception& error) {
  throw Error("cannot draw '", path.string(), "': ", error.what());
}

/// What fits into a narrow box: 7 for model.layers.7.
std::string short_name(const std::string& name) {
  const auto digits = name.substr(name.find_last_not_of("0123456789") + 1);
  return digits.empty() ? name : digits;
}

void draw_row(std::ostream& out, const StepTimeline& timeline, Row& row) {
  const double whole = timeline.end - timeline.start;
  // Later ones are on top, so what lies inside another stays visible.
  std::ranges::stable_sort(row.spans, std::greater<>(), &Span::length);
  for (const auto& span : row.spans) {
    const bool known = std::ranges::count(kKinds, span.kind) > 0;
    out << "<i class='" << (known ? span.kind : "other")
        << "' style='left:" << as_percent((span.start - timeline.start) / whole)
        << ";width:" << as_percent(span.length / whole) << "' title='" << escaped(span.kind) << ": "
        << escaped(span.name) << ", " << as_duration(span.length) << "'>";
    if (span.kind != "step" && span.kind != "wait")
      out << "<b>" << escaped(short_name(span.name)) << "</b>";
    out << "</i>";
  }
}

void draw_totals(std::ostream& out, const StepTimeline& timeline) {
  std::map<std::string, double> totals;
  for (const auto& [place, row] : timeline.rows) {
    if (place.first != RowGroup::kStream) continue;
    for (const auto& span : row.spans) totals[span.kind] += span.length;
  }
  for (const std::string kind : kKinds) {
    if (totals.contains(kind))
      out << "<span class='key " << kind << "'>" << kind << ' ' << as_duration(totals[kind])
          << "</span>";
  }
}

void draw_ruler(std::ostream& out, double whole, int zoom) {
  out << "<div class='ruler x" << zoom << "'>";
  for (const double tick : round_ticks(0, whole, 8 * zoom)) {
    if (tick < whole * (1 - (0.05 / zoom)))
      out << "<span style='left:" << as_percent(tick / whole) << "'>" << std::setprecision(7)
          << tick << " ms</span>";
  }
  out << "</div>";
}

}  // namespace

std::string draw_timeline(const std::filesystem::path& path) {
  auto timeline = read_timeline(path);
  constexpr std::array kZooms = {1, 4, 16, 64};
  std::ostringstream out;
  out << "<figure class='timeline'><figcaption><h2>One step of rank 0</h2>";
  draw_totals(out, timeline);
  out << "</figcaption>";
  for (const int zoom : kZooms) {
    out << "<input type='radio' name='zoom' id='x" << zoom << (zoom == 1 ? "' checked>" : "'>")
        << "<label for='x" << zoom << "'>" << zoom << "&times;</label>";
  }

  std::ostringstream names;
  std::ostringstream lanes;
  for (const int zoom : kZooms) draw_ruler(lanes, timeline.end - timeline.start, zoom);
  auto group = RowGroup::kStream;
  for (auto& [place, row] : timeline.rows) {
    const char* start = std::exchange(group, place.first) == place.first ? "<div class='lane'>"
                                                                         : "<div class='lane gap'>";
    names << start << escaped(row.name) << "</div>";
    lanes << start;
    draw_row(lanes, timeline, row);
    lanes << "</div>\n";
  }
  out << "<div class='rows'><div class='names'>" << names.str()
      << "</div><div class='window'><div class='lanes'>" << lanes.str() << "</div></div></div>"
      << "<p>The streams, then what used each buffer. Numbers are layers. Red is time that compute "
         "spent waiting; all other communication was hidden. Gaps in compute are the model outside "
         "its layers, and the loss.</p></figure>\n";
  return out.str();
}

}  // namespace tandem::detail::report
