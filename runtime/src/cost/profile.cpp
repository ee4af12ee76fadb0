#include "cost/profile.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>

#include "io/json.h"
#include "io/text.h"

namespace tandem::detail::cost {
namespace {

using Span = Profile::Span;

constexpr int kProfileVersion = 1;
constexpr double kMostMeasured = 1e18;

OrderedJson span_json(const Span& span) {
  auto peaks = OrderedJson::array();
  for (const auto& peak : span.peaks)
    peaks.push_back({std::llround(peak.bytes), std::llround(peak.fixed)});
  return {{"seconds", span.seconds}, {"change", std::llround(span.change)}, {"peaks", peaks}};
}

OrderedJson weights_json(const Weights& weights) {
  OrderedJson json = {{"parameters", weights.counts}, {"frozen", std::llround(weights.frozen)}};
  if (!weights.stored_frozen.empty()) json["stored_frozen"] = weights.stored_frozen;
  if (!weights.in_fp8.empty()) json["in_fp8"] = weights.in_fp8;
  if (!weights.frozen_in_fp8.empty()) json["frozen_in_fp8"] = weights.frozen_in_fp8;
  if (!weights.is_recomputable) json["recomputable"] = false;
  if (!weights.experts.empty()) json["experts"] = weights.experts;
  if (!weights.frozen_experts.empty()) json["frozen_experts"] = weights.frozen_experts;
  for (const auto& [index, matrices] : weights.matrices) {
    json["matrices"].push_back({{"parameter", index},
                                {"rows", matrices.rows},
                                {"columns", matrices.columns},
                                {"copies", matrices.copies}});
  }
  return json;
}

double number_within(const Json& value, const char* name, double least,
                     double most = kMostMeasured) {
  if (value.is_number() && value.get<double>() >= least && value.get<double>() <= most)
    return value.get<double>();
  throw Error(name, " is ", excerpt(dump_json(value)), ", and not a number from ", least, " to ",
              most);
}

double number_at(const Json& object, const char* key, double least, double most = kMostMeasured) {
  return number_within(object.at(key), key, least, most);
}

Span read_span(const Json& json) {
  Span span{number_at(json, "seconds", 0), number_at(json, "change", -kMostMeasured)};
  for (const auto& peak : json.at("peaks")) {
    span.peaks.push_back({number_within(peak.at(0), "a peak", -kMostMeasured),
                          number_within(peak.at(1), "a peak", 0)});
  }
  return span;
}

std::set<std::size_t> read_indices(const Json& json, const char* key, std::size_t count) {
  std::set<std::size_t> indices;
  for (const auto& index : json.value(key, Json::array()))
    indices.insert(
        static_cast<std::size_t>(number_within(index, key, 0, static_cast<double>(count) - 1)));
  return indices;
}

void read_matrices(const Json& json, Weights& weights) {
  const auto index = static_cast<std::size_t>(
      number_at(json, "parameter", 0, real(std::ssize(weights.counts)) - 1));
  const double count = real(weights.counts[index]);
  Matrices matrices{.columns = std::llround(number_at(json, "columns", 1, count)),
                    .copies = std::llround(number_at(json, "copies", 1, kMostExperts))};
  double rows = 0;
  for (const auto& each : json.at("rows"))
    rows += real(matrices.rows.emplace_back(std::llround(number_within(each, "rows", 1, count))));
  if (rows * real(matrices.columns) * real(matrices.copies) != count)
    throw Error("the matrices ", excerpt(dump_json(json)), " do not have ", weights.counts[index],
                " elements");
  weights.matrices[index] = std::move(matrices);
}

Weights read_weights(const Json& json) {
  Weights weights;
  for (const auto& count : json.at("parameters")) weights.counts.push_back(count_of(count));
  weights.frozen = number_at(json, "frozen", 0, weights.with_masters());
  for (const auto& count : json.value("stored_frozen", Json::array()))
    weights.stored_frozen.push_back(count_of(count));
  weights.in_fp8 = read_indices(json, "in_fp8", weights.counts.size());
  weights.frozen_in_fp8 = read_indices(json, "frozen_in_fp8", weights.stored_frozen.size());
  weights.is_recomputable = json.value("recomputable", true);
  weights.experts = read_indices(json, "experts", weights.counts.size());
  weights.frozen_experts = read_indices(json, "frozen_experts", weights.stored_frozen.size());
  for (const auto& matrices : json.value("matrices", Json::array()))
    read_matrices(matrices, weights);
  return weights;
}

Profile read_profile(const Json& json) {
  if (json.at("version") != kProfileVersion) {
    throw Error("its version is ", excerpt(dump_json(json.at("version"))),
                ", and this release reads ", kProfileVersion);
  }
  Profile profile{.measurement = {printable(json.at("device").get<std::string>()),
                                  json.at("cuda").get<bool>(), json.at("dtype").get<std::string>(),
                                  std::llround(number_at(json, "samples", 1))},
                  .root = read_weights(json.at("root")),
                  .before = read_span(json.at("before")),
                  .head = read_span(json.at("head"))};
  if (const auto& dtype = profile.measurement.dtype;
      dtype != "fp32" && dtype != "bf16" && dtype != "fp16" && dtype != "fp8") {
    throw Error("dtype is ", excerpt(dtype), ", and not fp32, bf16, fp16 or fp8");
  }
  if (json.contains("expert_size"))
    profile.measurement.expert_size =
        static_cast<int>(number_at(json, "expert_size", 1, kMostExperts));
  double count = profile.root.total();
  for (const auto& unit : json.at("units"))
    count += profile.units.emplace_back(read_weights(unit)).total();
  check_parameter_count(count);
  const double last_unit = real(std::ssize(profile.units)) - 1;
  if (last_unit >= kMostUnits)
    throw Error("it has ", profile.units.size(), " units; the planner takes up to ", kMostUnits);
  for (const auto& call : json.at("calls")) {
    profile.calls.push_back({.unit = static_cast<int>(number_at(call, "unit", -1, last_unit)),
                             .recomputed = call.at("recomputed").get<bool>(),
                             .has_backward = call.at("has_backward").get<bool>(),
                             .graph_bytes = number_at(call, "graph_bytes", 0),
                             .freed_input_bytes = number_at(call, "freed_input_bytes", 0),
                             .forward = read_span(call.at("forward")),
                             .after = read_span(call.at("after")),
                             .backward = read_span(call.at("backward"))});
  }
  return profile;
}

Pass scaled_pass(const Span& span, double scale) {
  double rise = std::max(0.0, scale * span.change);
  for (const auto& [bytes, fixed] : span.peaks)
    rise = std::max(rise, fixed + (scale * (bytes - fixed)));
  return {{.measured_seconds = scale * span.seconds}, {rise}, {scale * span.change}};
}

Pass changing_by(double bytes) { return {.rise = {std::max(bytes, 0.0)}, .change = {bytes}}; }

// The call was measured either with recomputation or without, and the other follows from that.
Stage scaled_call(const Profile::UnitCall& call, double scale) {
  const auto forward = scaled_pass(call.forward, scale);
  const auto after = scaled_pass(call.after, scale);
  const auto backward = scaled_pass(call.backward, scale);
  const double graph = scale * call.graph_bytes;
  const double inputs = scale * call.freed_input_bytes;

  Stage stage{.unit = call.unit,
              .training = {forward.then(after), backward},
              .has_backward = call.has_backward};
  stage.recomputed = stage.training;
  // With no graph at all, it would hold no more than this, and hand on what it was given.
  stage.inference = {.rise = forward.then(changing_by(-graph)).then(after).rise};
  if (!call.has_backward) return stage;

  stage.recomputed.forward = forward.then(changing_by(inputs - graph)).then(after);
  if (call.recomputed) {
    auto& without = stage.training.backward;
    without.work.measured_seconds =
        std::max(0.0, backward.work.measured_seconds - forward.work.measured_seconds);
    without.rise = {std::max(0.0, backward.rise.total() - forward.change.total())};
    without.change = {backward.change.total() - graph};
  } else {
    const double second_outputs = forward.change.total() - graph;
    stage.recomputed.backward = forward.then(backward).then(changing_by(-second_outputs - inputs));
  }
  return stage;
}

Workload scaled_workload(const Profile& profile, double scale) {
  const auto before = scaled_pass(profile.before, scale);
  const auto head = scaled_pass(profile.head, scale);
  Workload workload{.late_root = profile.root,
                    .units = profile.units,
                    .before = {.training = {.forward = before}, .inference = before},
                    .after = {.training = {.backward = head}, .inference = head}};
  for (const auto& call : profile.calls) workload.calls.push_back(scaled_call(call, scale));
  return workload;
}

}  // namespace

std::string profile_text(const Profile& profile) {
  auto units = OrderedJson::array();
  for (const auto& unit : profile.units) units.push_back(weights_json(unit));
  auto calls = OrderedJson::array();
  for (const auto& call : profile.calls) {
    calls.push_back({{"unit", call.unit},
                     {"recomputed", call.recomputed},
                     {"has_backward", call.has_backward},
                     {"graph_bytes", std::llround(call.graph_bytes)},
                     {"freed_input_bytes", std::llround(call.freed_input_bytes)},
                     {"forward", span_json(call.forward)},
                     {"after", span_json(call.after)},
                     {"backward", span_json(call.backward)}});
  }
  OrderedJson json = {
      {"format", std::string(kProfileFormat)}, {"version", kProfileVersion},
      {"device", profile.measurement.device},  {"cuda", profile.measurement.cuda},
      {"dtype", profile.measurement.dtype},    {"samples", profile.measurement.samples},
      {"root", weights_json(profile.root)},    {"units", units},
      {"before", span_json(profile.before)},   {"calls", calls},
      {"head", span_json(profile.head)}};
  if (profile.measurement.expert_size > 1) json["expert_size"] = profile.measurement.expert_size;
  return dump_json(json) + '\n';
}

Profile parse_profile(std::string_view text) try {
  return read_profile(parse_object(text, 1 << 22));
} catch (const std::exception& error) {
  throw Error(error.what(), "; measure the step again");
}

Model profiled_model(Profile profile) {
  Model model{.measurement = profile.measurement};
  model.workload = [measured = std::move(profile)](const Job& job, bool /*cuda*/) {
    const double samples = real(job.micro_batch) * job.together();
    return scaled_workload(measured, samples / real(measured.measurement.samples));
  };
  return model;
}

}  // namespace tandem::detail::cost
